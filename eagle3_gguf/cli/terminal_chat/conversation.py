"""The turns of a chat, kept within the context."""

import logging
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

from eagle3_gguf.results import Piece

if TYPE_CHECKING:
    from eagle3_gguf.engine import Engine

# When a prompt passes the first share of the context, old turns go until it is under the second. Dropping
# many at once matters, because every drop makes the model read the rest again.
_FULL, _ROOMY = 0.75, 0.5

logger = logging.getLogger(__name__)


class Conversation:
    """`options` are those of `Engine.stream`."""

    def __init__(self, engine: "Engine", system: str | None = None, **options: Any) -> None:
        self.turns: list[dict[str, str]] = []
        self._engine, self._system, self._options = engine, system, options

    def reply(self, text: str) -> Generator[Piece, None, None]:
        """A reply that is cut short is remembered as far as it got. A refused message is not."""
        turns = [*self.turns, {"role": "user", "content": text}]
        prompt, dropped = self._engine.tokenize(turns, system=self._system), 0
        if len(prompt) > _FULL * self._engine.ctx_size:
            while len(prompt) > _ROOMY * self._engine.ctx_size and dropped < len(self.turns):
                dropped += 2
                prompt = self._engine.tokenize(turns[dropped:], system=self._system)
        pieces = self._engine.stream(prompt, cache_prompt=True, **self._options)
        if dropped:
            logger.warning("The context is full, so the oldest %d messages are forgotten. Raise -c.", dropped)
        answer = {"role": "assistant", "content": ""}
        for piece in pieces:
            self.turns = [*turns[dropped:], answer]
            answer["content"] += piece.text
            yield piece
