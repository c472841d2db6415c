"""Turns the pieces of a request's answers into chunks to stream, or into one reply."""

import secrets
import time
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby

from eagle3_gguf.api.openai.logprobs import LogprobQueue, chat_logprobs, completion_logprobs
from eagle3_gguf.api.openai.requests import CompletionRequest, GenerationRequest
from eagle3_gguf.api.openai.usage import timings, usage
from eagle3_gguf.api.reply import BaseReply
from eagle3_gguf.api.reply import Json as Json
from eagle3_gguf.decoding.sequence import TokenSequence
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.results import Logprob, Piece
from eagle3_gguf.text.answer_parser import AnswerParser
from eagle3_gguf.text.answer_reader import Event


def joined(pieces: list[Piece]) -> Piece:
    """Merges consecutive pieces into one. It keeps their text, logprobs and result, but not their tokens."""
    if len(pieces) == 1:
        return pieces[0]
    logprobs = tuple(each for piece in pieces for each in piece.logprobs)
    return Piece("".join([piece.text for piece in pieces]), [], pieces[-1].result, 0, logprobs)


def _split_at_drafts(pieces: list[Piece]) -> Iterator[tuple[Piece, bool]]:
    """Splits each piece where its accepted drafts end, and yields each part with whether it was drafted."""
    for piece in pieces:
        if split := piece.drafted_characters:
            yield Piece(piece.text[:split], []), True
        yield replace(piece, text=piece.text[split:]), False


class Reply(BaseReply):
    """Formats the answers to one request. A choice's index is that of its sequence in `sequences`.

    Call `chunks` and then `closing_chunks` to stream, or `whole` for a single reply.
    """

    STREAM_END = b"data: [DONE]\n\n"

    _ID_PREFIX: str
    _OBJECT: str
    _CHUNK_OBJECT: str

    def __init__(
        self, request: GenerationRequest, name: str, model: LlamaModel, sequences: list[TokenSequence]
    ) -> None:
        super().__init__(sequences, streams=request.stream, per_prompt=request.n)
        self.request, self._model = request, model
        self._logprobs = [LogprobQueue(model) for _ in sequences]
        self._head = {
            "id": self._ID_PREFIX + secrets.token_hex(16),
            "created": int(time.time()),
            "model": name,
        }

    @abstractmethod
    def _chunk_choices(self, index: int, piece: Piece, logprobs: list[Logprob]) -> list[Json]:
        """Returns one choice for each chunk that the piece becomes in a stream."""

    @abstractmethod
    def _whole_choice(self, index: int, piece: Piece, logprobs: list[Logprob]) -> Json:
        """Returns the choice for a piece that holds a whole answer."""

    def _chunk(self, choices: list[Json]) -> Json:
        return {**self._head, "object": self._CHUNK_OBJECT, "choices": choices}

    def _totals(self) -> Json:
        return {
            "usage": usage(self.sequences, self.request.n),
            "timings": timings(self.sequences[0]),
        }

    def chunks(self, index: int, pieces: list[Piece]) -> list[Json]:
        """Returns the chunks for the new pieces of choice `index`."""
        chunks = []
        for piece, drafted in (
            _split_at_drafts(pieces) if self.request.mark_drafts else [(joined(pieces), False)]
        ):
            for choice in self._chunk_choices(index, piece, self._logprobs[index].release(piece)):
                chunks.append(self._chunk([choice]) | ({"drafted": True} if drafted else {}))
        if chunks and (pieces[-1].result or self.request.timings_per_token):
            chunks[-1]["timings"] = timings(self.sequences[index])
        return chunks

    def closing_chunks(self) -> list[Json]:
        """Returns the chunk with the usage, if the request asked for one."""
        return [self._chunk([]) | self._totals()] if self.request.stream_options.include_usage else []

    def whole(self, answers: Iterable[list[Piece]]) -> Json:
        """Returns the complete reply, given all the pieces of each choice in order."""
        choices = [
            self._whole_choice(index, piece, self._logprobs[index].release(piece))
            for index, piece in enumerate(map(joined, answers))
        ]
        return {**self._head, "object": self._OBJECT, "choices": choices, **self._totals()}


class CompletionReply(Reply):
    """The reply to a completion request. `prompts` are the texts that `echo` and logprob offsets need."""

    _ID_PREFIX, _OBJECT, _CHUNK_OBJECT = "cmpl-", "text_completion", "text_completion"

    def __init__(
        self,
        request: CompletionRequest,
        name: str,
        model: LlamaModel,
        sequences: list[TokenSequence],
        prompts: list[str],
    ) -> None:
        super().__init__(request, name, model, sequences)
        texts = [prompt for prompt in prompts for _ in range(request.n)]
        self._echoes = dict(enumerate(texts)) if request.echo else {}
        self._offsets = list(map(len, texts))

    def _whole_choice(self, index: int, piece: Piece, logprobs: list[Logprob]) -> Json:
        described = None
        if logprobs:
            described = completion_logprobs(self._model, logprobs, self._offsets[index])
            self._offsets[index] += sum(map(len, described["tokens"]))
        text, reason = self._echoes.pop(index, "") + piece.text, piece.result and piece.result.finish_reason
        return {"index": index, "text": text, "logprobs": described, "finish_reason": reason}

    def _chunk_choices(self, index: int, piece: Piece, logprobs: list[Logprob]) -> list[Json]:
        choice = self._whole_choice(index, piece, logprobs)
        return [choice] if choice["text"] or logprobs or piece.result else []


class ChatReply(Reply):
    """The reply to a chat request. Each choice has a parser that separates reasoning and tool calls."""

    _ID_PREFIX, _OBJECT, _CHUNK_OBJECT = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(
        self,
        request: GenerationRequest,
        name: str,
        model: LlamaModel,
        sequences: list[TokenSequence],
        parsers: list[AnswerParser],
    ) -> None:
        super().__init__(request, name, model, sequences)
        self._parsers = parsers
        self._call_counts = [0] * len(sequences)
        self._role_unsent = set(range(len(sequences)))

    def events(self, index: int, pieces: list[Piece]) -> Iterator[Event]:
        """Parses the new pieces, and merges neighbouring events of one kind, except for calls."""
        piece = joined(pieces)
        events = self._parsers[index].feed(piece.text, last=piece.result is not None)
        for kind, alike in groupby(events, lambda event: event.kind):
            texts = [event.text for event in alike]
            yield from [Event(kind, text) for text in (texts if kind == "call" else ["".join(texts)])]

    def _new_call(self, index: int, name: str) -> Json:
        self._call_counts[index] += 1
        return {
            "id": "call_" + secrets.token_hex(12),
            "type": "function",
            "function": {"name": name, "arguments": ""},
        }

    def _choice(self, index: int, logprobs: list[Logprob], piece: Piece | None = None) -> Json:
        """Returns the fields that every choice has. Passing the last `piece` sets the finish reason."""
        reason = piece.result.finish_reason if piece and piece.result else None
        return {
            "index": index,
            "logprobs": chat_logprobs(self._model, logprobs) if logprobs else None,
            "finish_reason": "tool_calls" if reason == "stop" and self._call_counts[index] else reason,
        }

    def _delta(self, index: int, event: Event) -> Json:
        if event.kind not in ("call", "arguments"):
            return {event.kind: event.text}
        call = (
            self._new_call(index, event.text)
            if event.kind == "call"
            else {"function": {"arguments": event.text}}
        )
        return {"tool_calls": [{"index": self._call_counts[index] - 1, **call}]}

    def _chunk_choices(self, index: int, piece: Piece, logprobs: list[Logprob]) -> list[Json]:
        deltas = [self._delta(index, event) for event in self.events(index, [piece])] or [{}] * bool(logprobs)
        choices = [
            self._choice(index, logprobs if not number else []) | {"delta": delta}
            for number, delta in enumerate(deltas)
        ]
        if index in self._role_unsent:
            self._role_unsent.remove(index)
            choices.insert(0, self._choice(index, []) | {"delta": {"role": "assistant", "content": None}})
        return [*choices, self._choice(index, [], piece) | {"delta": {}}] if piece.result else choices

    def _whole_choice(self, index: int, piece: Piece, logprobs: list[Logprob]) -> Json:
        message: Json = {"role": "assistant", "content": ""}
        for kind, text in self.events(index, [piece]):
            if kind == "call":
                message.setdefault("tool_calls", []).append(self._new_call(index, text))
            elif kind == "arguments":
                message["tool_calls"][-1]["function"]["arguments"] += text
            else:
                message[kind] = message.get(kind, "") + text
        if "tool_calls" in message:
            message["content"] = message["content"] or None
        return self._choice(index, logprobs, piece) | {"message": message}
