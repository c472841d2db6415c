"""What the server needs from the reply to a request, in any protocol."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar

from pydantic_core import to_json

from eagle3_gguf.decoding.sequence import TokenSequence
from eagle3_gguf.results import Piece

Json = dict[str, Any]


class BaseReply(ABC):
    """Holds the sequences that answer a request, and formats their pieces.

    Each prompt has `per_prompt` consecutive sequences. A stream has the `opening_chunks`, then `chunks`, and
    then either the `closing_chunks` and `STREAM_END`, or the `failure_chunks`.
    """

    MEDIA_TYPE: ClassVar[str] = "text/event-stream; charset=utf-8"
    STREAM_END: ClassVar[bytes] = b""

    def __init__(self, sequences: list[TokenSequence], *, streams: bool, per_prompt: int = 1) -> None:
        self.sequences, self.streams, self.per_prompt = sequences, streams, per_prompt

    @abstractmethod
    def whole(self, answers: Iterable[list[Piece]]) -> Json | list[Json]:
        """Returns the complete reply, given all the pieces of each sequence in order."""

    @abstractmethod
    def chunks(self, index: int, pieces: list[Piece]) -> list[Json]:
        """Returns the chunks for the new pieces of sequence `index`."""

    def opening_chunks(self) -> list[Json]:
        return []

    def closing_chunks(self) -> list[Json]:
        return []

    def keep_alive(self) -> bytes:
        """Returns what a stream sends after a second of silence. By default that is an empty comment."""
        return b":\n\n"

    def failure_chunks(self, body: Json) -> list[Json]:
        """Returns the chunks that end a failed stream. `body` is what an error response would hold."""
        return [body]

    def framed(self, chunks: Iterable[Json]) -> bytes:
        """Returns the chunks as server-sent events."""
        return b"".join([b"data: %s\n\n" % to_json(chunk) for chunk in chunks])
