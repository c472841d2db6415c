"""Answers `/api/chat` and `/api/generate` in Ollama's shapes, whole or as lines of JSON."""

import time
from abc import abstractmethod
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime, timezone

from pydantic_core import from_json, to_json

from eagle3_gguf.api.block_reply import Block, BlockReply
from eagle3_gguf.api.llama_server.prompts import infill_prompt
from eagle3_gguf.api.llama_server.requests import InfillRequest
from eagle3_gguf.api.ollama.requests import OllamaGenerateRequest
from eagle3_gguf.api.openai.replies import ChatReply
from eagle3_gguf.api.openai.requests import CompletionRequest
from eagle3_gguf.api.reply import Json
from eagle3_gguf.api.service import Service
from eagle3_gguf.api.translation import validated
from eagle3_gguf.text.answer_parser import AnswerParser
from eagle3_gguf.text.prompter import Prompter

_NANOSECONDS = 1e9


def _head(name: str) -> Json:
    return {"model": name, "created_at": datetime.now(timezone.utc).isoformat(), "done": False}


def _calls(blocks: list[Block]) -> list[Json]:
    """Returns the calls among the blocks. Ollama's shape cannot hold one that was cut short."""
    calls: list[Json] = []
    for block in blocks:
        if block.kind == "call":
            with suppress(ValueError):
                arguments = from_json(block.text, allow_inf_nan=False)
                function = {"index": len(calls), "name": block.name, "arguments": arguments}
                calls.append({"id": f"call_{block.id}", "function": function})
    return calls


class OllamaReply(BlockReply):
    """The base of both routes' replies. The request came at `arrived`, by `time.monotonic`."""

    MEDIA_TYPE = "application/x-ndjson"

    def __init__(self, chat: ChatReply, name: str, arrived: float) -> None:
        super().__init__(chat, name)
        self._arrived, self._load_seconds = arrived, time.monotonic() - arrived

    @staticmethod
    @abstractmethod
    def _body(content: str, extras: Json) -> Json:
        """Returns the fields that hold an answer's text, and any `thinking` or `tool_calls`."""

    @classmethod
    def without_answer(cls, name: str, reason: str) -> Json:
        """Returns the reply to a request that only loads or unloads a model."""
        return _head(name) | cls._body("", {}) | {"done": True, "done_reason": reason}

    def _chunk(self, content: str = "", **extras: object) -> Json:
        return _head(self._name) | self._body(content, {key: each for key, each in extras.items() if each})

    def _opened(self, block: Block) -> list[Json]:
        return []

    def _grown(self, block: Block, text: str) -> list[Json]:
        if block.kind == "call":
            return []
        return [self._chunk(text) if block.kind == "content" else self._chunk(thinking=text)]

    def _closed(self, block: Block) -> list[Json]:
        calls = [call for call in _calls(self._blocks) if call["id"].endswith(block.id)]
        return [self._chunk(tool_calls=calls)] if calls else []

    def _totals(self) -> Json:
        sequence = self._sequence
        seconds = {
            "total_duration": time.monotonic() - self._arrived,
            "load_duration": self._load_seconds,
            "prompt_eval_duration": sequence.tally.prompt_seconds,
            "eval_duration": sequence.tally.seconds,
        }
        return {
            "done": True,
            "done_reason": sequence.finish_reason,
            "prompt_eval_count": sequence.prompt_length,
            "eval_count": len(sequence.tokens) - sequence.prompt_length,
            # Clients divide by these durations, so none is zero.
            **{name: max(round(each * _NANOSECONDS), 1) for name, each in seconds.items()},
        }

    def _finished(self) -> Json:
        content, thinking = (
            "".join(block.text for block in self._blocks if block.kind == kind)
            for kind in ("content", "reasoning_content")
        )
        return self._chunk(content, thinking=thinking, tool_calls=_calls(self._blocks)) | self._totals()

    def closing_chunks(self) -> list[Json]:
        return [self._chunk() | self._totals()]

    def keep_alive(self) -> bytes:
        """Returns a chunk with no text, since clients parse every line as JSON."""
        return self.framed([self._chunk()])

    def framed(self, chunks: Iterable[Json]) -> bytes:
        return b"".join([to_json(chunk) + b"\n" for chunk in chunks])


class OllamaChatReply(OllamaReply):
    @staticmethod
    def _body(content: str, extras: Json) -> Json:
        return {"message": {"role": "assistant", "content": content, **extras}}


class OllamaGenerateReply(OllamaReply):
    @staticmethod
    def _body(content: str, extras: Json) -> Json:
        return {"response": content, **extras}

    def _totals(self) -> Json:
        # `context` is not supported as input. It is still returned, so that a client that relies on it sends
        # it back and gets an error, instead of silently losing its history.
        return super()._totals() | {"context": list(self._sequence.tokens)}


def start_generating(service: Service, prompter: Prompter, request: OllamaGenerateRequest) -> ChatReply:
    """Starts the answer to `/api/generate`. With `raw` or a suffix, its text is not parsed."""
    if not (request.raw or request.suffix):
        return service.chat(request.as_chat())
    prompt: str | list[int] = request.prompt
    if request.suffix:
        sides = {"input_prefix": request.prompt, "input_suffix": request.suffix}
        prompt = infill_prompt(prompter, validated(InfillRequest, sides))
    completion = validated(CompletionRequest, request.generation_fields() | {"prompt": prompt})
    sequences = service.complete(completion).sequences
    return ChatReply(completion, service.name, prompter.model, sequences, [AnswerParser()])
