"""Formats a chat reply for OpenAI's Responses API, whole or as a stream of events."""

from collections.abc import Callable
from itertools import count

from eagle3_gguf.api.block_reply import Block, BlockReply
from eagle3_gguf.api.openai.replies import ChatReply
from eagle3_gguf.api.openai.usage import timings, usage
from eagle3_gguf.api.reply import Json
from eagle3_gguf.api.responses.envelope import Envelope
from eagle3_gguf.api.responses.requests import ResponsesRequest
from eagle3_gguf.api.responses.tools import CUSTOM_INPUT

# Each type of item has a prefix for its id, a name for the events with its text, and a field for that text.
_ITEM_TYPES = {
    "message": ("msg", "output_text", "text"),
    "reasoning": ("rs", "reasoning_text", "text"),
    "function_call": ("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input", "input"),
}
_KEEP_ALIVES_PER_EVENT = 10


def _part(block: Block) -> Json:
    if block.kind == "content":
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
    return {"type": "reasoning_text", "text": block.text}


class ResponseReply(BlockReply):
    """The reply to a request to `/v1/responses`. `tokenize` is for counting the reasoning's tokens."""

    def __init__(
        self, chat: ChatReply, name: str, request: ResponsesRequest, tokenize: Callable[[str], list[int]]
    ) -> None:
        super().__init__(chat, name)
        self._request, self._tokenize = request, tokenize
        self._envelope, self._keep_alives = Envelope(request, name), count()
        self._items: list[Json] = []  # One is added whenever a block closes.

    def _type(self, block: Block) -> str:
        if block.kind != "call":
            return "message" if block.kind == "content" else "reasoning"
        offered = self._request.offered.get(block.name)
        return "custom_tool_call" if offered and offered.tool.type == "custom" else "function_call"

    def _text(self, block: Block) -> str:
        if self._type(block) == "custom_tool_call":
            return str(block.arguments().get(CUSTOM_INPUT, ""))
        return block.text

    def _item_id(self, block: Block) -> str:
        return f"{_ITEM_TYPES[self._type(block)][0]}_{block.id}"

    def _item(self, block: Block, status: str) -> Json:
        kind = self._type(block)
        item: Json = {"type": kind, "id": self._item_id(block), "status": status}
        if block.kind != "call":
            item["content"] = [_part(block)] if block.text else []
            rest: Json = {"role": "assistant"} if kind == "message" else {"summary": []}
            return item | rest
        item |= {"call_id": f"call_{block.id}", "name": block.name, _ITEM_TYPES[kind][2]: self._text(block)}
        if (offered := self._request.offered.get(block.name)) and offered.namespace:
            item |= {"namespace": offered.namespace, "name": offered.tool.name}
        return item

    def _event_in(self, block: Block, kind: str, **fields: object) -> Json:
        """Returns an event about the inside of a block's item."""
        if block.kind != "call":
            fields["content_index"] = 0
        if kind.startswith("output_text"):
            fields["logprobs"] = []
        return self._envelope.event(kind, item_id=self._item_id(block), output_index=block.index, **fields)

    def _delta(self, block: Block, text: str) -> Json:
        return self._event_in(block, f"{_ITEM_TYPES[self._type(block)][1]}.delta", delta=text)

    def _opened(self, block: Block) -> list[Json]:
        item = self._item(block, "in_progress")
        events = [self._envelope.event("output_item.added", output_index=block.index, item=item)]
        if block.kind != "call":
            events.append(self._event_in(block, "content_part.added", part=_part(block)))
        return events

    def _grown(self, block: Block, text: str) -> list[Json]:
        if self._type(block) == "custom_tool_call":
            return []  # Its input is inside JSON, and is sent once that has been parsed.
        return [self._delta(block, text)]

    def _closed(self, block: Block) -> list[Json]:
        kind, text, events = self._type(block), self._text(block), []
        _, name, field = _ITEM_TYPES[kind]
        if kind == "custom_tool_call":
            events.append(self._delta(block, text))
        named = {"name": self._item(block, "completed")["name"]} if kind == "function_call" else {}
        events.append(self._event_in(block, f"{name}.done", **{field: text}, **named))
        if block.kind != "call":
            events.append(self._event_in(block, "content_part.done", part=_part(block)))
        self._items.append(self._item(block, self._status() if block is self._blocks[-1] else "completed"))
        return [
            *events,
            self._envelope.event("output_item.done", output_index=block.index, item=self._items[-1]),
        ]

    def _status(self) -> str:
        return "incomplete" if self._sequence.finish_reason == "length" else "completed"

    def _finished(self) -> Json:
        counts = usage(self.sequences, 1)
        thoughts = "".join(block.text for block in self._blocks if block.kind == "reasoning_content")
        reasoning_tokens = min(len(self._tokenize(thoughts)), counts["completion_tokens"])
        totals = {
            "input_tokens": counts["prompt_tokens"],
            "input_tokens_details": counts["prompt_tokens_details"] | {"cache_write_tokens": 0},
            "output_tokens": counts["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
            "total_tokens": counts["total_tokens"],
        }
        response = self._envelope.response(self._status(), self._items)
        return response | {"usage": totals, "timings": timings(self._sequence)}

    def opening_chunks(self) -> list[Json]:
        return self._envelope.opening()

    def keep_alive(self) -> bytes:
        """Returns an event that changes nothing. Codex gives up after five minutes of only comments."""
        if len(self._items) < len(self._blocks):
            return self.framed([self._delta(self._blocks[-1], "")])
        # This event repeats the tools and the instructions, so it is sent less often.
        if next(self._keep_alives) % _KEEP_ALIVES_PER_EVENT:
            return super().keep_alive()
        response = self._envelope.response("in_progress", self._items)
        return self.framed([self._envelope.event("in_progress", response=response)])

    def closing_chunks(self) -> list[Json]:
        return [self._envelope.event(self._status(), response=self._finished())]

    def failure_chunks(self, body: Json) -> list[Json]:
        return self._envelope.failure(body, self._items)
