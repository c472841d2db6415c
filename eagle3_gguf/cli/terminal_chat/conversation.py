"""Keeps a chat's history, and drops its oldest turns when the context fills."""

import logging
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

from eagle3_gguf.results import Piece

if TYPE_CHECKING:
    from eagle3_gguf.engine import Engine

# When a prompt passes the first fraction of the context, old turns are dropped until it is under the second.
# Many go at once, because each drop means that the rest must be prefilled again.
_TRIM_ABOVE, _TRIM_TO = 0.75, 0.5

logger = logging.getLogger(__name__)


class Conversation:
    """A chat with one engine. `options` are passed to `Engine.stream` for every reply."""

    def __init__(self, engine: "Engine", system: str | None = None, **options: Any) -> None:
        self.turns: list[dict[str, str]] = []
        self._engine, self._system, self._options = engine, system, options

    def reply(self, text: str) -> Generator[Piece, None, None]:
        """Streams the reply to a message, and adds both to `turns`.

        A reply that is stopped early is kept as far as it got. A refused message leaves `turns` unchanged.
        """
        turns = [*self.turns, {"role": "user", "content": text}]
        prompt, dropped = self._engine.tokenize(turns, system=self._system), 0
        if len(prompt) > _TRIM_ABOVE * self._engine.ctx_size:
            while len(prompt) > _TRIM_TO * self._engine.ctx_size and dropped < len(self.turns):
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
