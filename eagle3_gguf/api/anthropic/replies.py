"""Formats a chat reply for Anthropic's Messages API, whole or as a stream of events."""

import secrets

from eagle3_gguf.api.block_reply import Block, BlockReply
from eagle3_gguf.api.openai.replies import ChatReply
from eagle3_gguf.api.reply import Json

# Nothing checks a signature, but clients send a block of thinking back as such only if it has one.
_SIGNATURE = "unsigned"
# Each kind of block has a type of delta, and a field in it for the new text.
_DELTAS = {
    "content": ("text_delta", "text"),
    "reasoning_content": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


def _content_block(block: Block) -> Json:
    if block.kind == "call":
        return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name, "input": block.arguments()}
    if block.kind == "content":
        return {"type": "text", "text": block.text}
    return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE if block.text else ""}


def _delta(block: Block, kind: str, field: str, text: str) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, field: text}}


class MessageReply(BlockReply):
    """The reply to a request to `/v1/messages`."""

    def __init__(self, chat: ChatReply, name: str, context_size: int) -> None:
        super().__init__(chat, name)
        self._id, self._context_size = f"msg_{secrets.token_hex(16)}", context_size

    def keep_alive(self) -> bytes:
        return self.framed([{"type": "ping"}])

    def _opened(self, block: Block) -> list[Json]:
        return [{"type": "content_block_start", "index": block.index, "content_block": _content_block(block)}]

    def _grown(self, block: Block, text: str) -> list[Json]:
        return [_delta(block, *_DELTAS[block.kind], text)]

    def _closed(self, block: Block) -> list[Json]:
        stop = {"type": "content_block_stop", "index": block.index}
        if block.kind == "reasoning_content":
            return [_delta(block, "signature_delta", "signature", _SIGNATURE), stop]
        return [stop]

    def _ending(self) -> Json:
        stop_string = self._sequence.stop_string
        if self._sequence.finish_reason == "length":
            is_full = len(self._sequence.tokens) >= self._context_size
            reason = "model_context_window_exceeded" if is_full else "max_tokens"
        elif stop_string:
            reason = "stop_sequence"
        else:
            reason = "tool_use" if any(block.kind == "call" for block in self._blocks) else "end_turn"
        return {"stop_reason": reason, "stop_sequence": stop_string}

    def _usage(self, cached: int, generated: int) -> Json:
        """Returns the token counts. Unlike OpenAI's, `input_tokens` leaves out the cached ones."""
        return {
            "input_tokens": self._sequence.prompt_length - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": generated,
        }

    def _final_usage(self) -> Json:
        sequence = self._sequence
        return self._usage(sequence.tally.cached_tokens, len(sequence.tokens) - sequence.prompt_length)

    def _empty_message(self) -> Json:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self._name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(0, 0),
        }

    def _finished(self) -> Json:
        content = list(map(_content_block, self._blocks))
        return self._empty_message() | self._ending() | {"content": content, "usage": self._final_usage()}

    def opening_chunks(self) -> list[Json]:
        return [{"type": "message_start", "message": self._empty_message()}]

    def closing_chunks(self) -> list[Json]:
        ending = {"type": "message_delta", "delta": self._ending(), "usage": self._final_usage()}
        return [ending, {"type": "message_stop"}]
