"""The base of the replies that give an answer as a list of blocks, each of reasoning, text or one call."""

import secrets
from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from pydantic_core import from_json, to_json

from eagle3_gguf.api.openai.replies import ChatReply
from eagle3_gguf.api.reply import BaseReply, Json
from eagle3_gguf.results import Piece


@dataclass
class Block:
    """A block of an answer, at `index` in the list. A call has a `name`, and its text is its arguments."""

    index: int
    kind: Literal["content", "reasoning_content", "call"]
    name: str = ""
    text: str = ""
    id: str = field(default_factory=lambda: secrets.token_hex(12))

    def arguments(self) -> Json:
        """Returns a call's arguments. If the call was cut short, they are the ones that it finished."""
        try:
            parsed = from_json(self.text, allow_inf_nan=False, allow_partial=True)
        except ValueError:
            return {}
        return parsed if isinstance(parsed, dict) else {}


def named_events(chunks: Iterable[Json]) -> bytes:
    """Returns the chunks as server-sent events, each of which is named after its type."""
    return b"".join([b"event: %s\ndata: %s\n\n" % (each["type"].encode(), to_json(each)) for each in chunks])


class BlockReply(BaseReply):
    """Regroups the one answer of a chat reply into blocks. A subclass gives each step its events."""

    def __init__(self, chat: ChatReply, name: str) -> None:
        super().__init__(chat.sequences, streams=chat.streams)
        self._chat, self._name, self._sequence = chat, name, chat.sequences[0]
        self._blocks: list[Block] = []

    @abstractmethod
    def _opened(self, block: Block) -> list[Json]:
        """Returns the events for a new block, which has no text yet."""

    @abstractmethod
    def _grown(self, block: Block, text: str) -> list[Json]:
        """Returns the events for text that was added to a block."""

    @abstractmethod
    def _closed(self, block: Block) -> list[Json]:
        """Returns the events for a block that will get no more text."""

    @abstractmethod
    def _finished(self) -> Json:
        """Returns the complete reply, once the answer has ended."""

    def chunks(self, index: int, pieces: list[Piece]) -> list[Json]:
        events, blocks = [], self._blocks
        for kind, text in self._chat.events(index, pieces):
            if kind != "arguments" and (kind == "call" or not blocks or blocks[-1].kind != kind):
                blocks.append(Block(len(blocks), kind, name=text if kind == "call" else ""))
                events += self._closed(blocks[-2]) if len(blocks) > 1 else []
                events += self._opened(blocks[-1])
            if kind != "call":
                blocks[-1].text += text
                events += self._grown(blocks[-1], text)
        return events + self._closed(blocks[-1]) if blocks and pieces[-1].result else events

    def whole(self, answers: Iterable[list[Piece]]) -> Json:
        (pieces,) = answers
        self.chunks(0, pieces)
        return self._finished()

    def framed(self, chunks: Iterable[Json]) -> bytes:
        return named_events(chunks)
