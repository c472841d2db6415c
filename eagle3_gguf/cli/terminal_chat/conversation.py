"""Keeps a chat's history, and drops its oldest turns when the context fills."""

import logging
from bisect import bisect_left
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

from eagle3_convert.errors import Eagle3Error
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
        self.engine, self.system, self.options = engine, system, options

    def reply(self, text: str) -> Generator[Piece, None, None]:
        """Streams the reply to a message, and adds both to `turns`.

        A reply that is stopped early is kept as far as it got. A refused message leaves `turns` unchanged.
        """
        return self._answer([*self.turns, {"role": "user", "content": text}])

    def regenerate(self) -> Generator[Piece, None, None]:
        """Streams a new reply to the user's last message, in place of the old one."""
        if not (starts := _user_turns(self.turns)):
            raise Eagle3Error("There is no reply to write again. Send a message first.")
        return self._answer(self.turns[: starts[-1] + 1])

    def _answer(self, turns: list[dict[str, str]]) -> Generator[Piece, None, None]:
        dropped = self._turns_to_drop(turns)
        pieces = self.engine.stream(turns[dropped:], system=self.system, cache_prompt=True, **self.options)
        if dropped:
            logger.warning("The context is full, so the oldest %d messages are forgotten. Raise -c.", dropped)
        answer = {"role": "assistant", "content": ""}
        for piece in pieces:
            self.turns = [*turns[dropped:], answer]
            answer["content"] += piece.text
            if piece.reasoning:  # The chat template decides whether later prompts hold it.
                answer["reasoning_content"] = answer.get("reasoning_content", "") + piece.reasoning
            yield piece

    def _turns_to_drop(self, turns: list[dict[str, str]]) -> int:
        """Returns how many of the first turns must go. What is left starts with a message from the user."""

        def fits(dropped: int, fraction: float) -> bool:
            variables = self.options.get("chat_template_kwargs")
            try:
                tokens = self.engine.tokenize(
                    turns[dropped:], system=self.system, chat_template_kwargs=variables
                )
            except ValueError:  # The text is too long even to tokenize.
                return False
            return len(tokens) <= fraction * self.engine.ctx_size

        if fits(0, _TRIM_ABOVE):
            return 0
        # A loaded conversation may be far longer than the context, so the cut is found by bisection.
        *earlier, last = _user_turns(turns)
        return [*earlier, last][bisect_left(earlier, True, key=lambda start: fits(start, _TRIM_TO))]


def _user_turns(turns: list[dict[str, str]]) -> list[int]:
    return [index for index, turn in enumerate(turns) if turn["role"] == "user"]
