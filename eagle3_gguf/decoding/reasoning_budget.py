"""Ends a model's reasoning once it has used a number of tokens, as llama-server's reasoning budget does."""

import codecs
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

_LONGEST_CHARACTER = 4  # bytes of UTF-8, and so the most tokens that one character takes


@dataclass(frozen=True)
class ReasoningBudget:
    """The most tokens that a block of reasoning may have, and how to recognise and to end one.

    Tags are matched as text, since a vocabulary may have several ways to spell one.
    """

    tokens: int
    start: bytes
    ends: Sequence[bytes]  # The model may end its reasoning with any of these.
    closing: Sequence[int]  # These tokens are forced when the budget is spent: a message, and the end tag.
    spell: Callable[[int], bytes]  # This returns a token's bytes, for a control token too.
    spent: int | None = None  # the tokens of reasoning that end the prompt, or None if it has opened none


class BudgetKeeper:
    """Follows one answer, and says when its next token is forced. Each block of reasoning has the budget."""

    def __init__(self, budget: ReasoningBudget) -> None:
        self._budget = budget
        self._left: int | None = None  # This is None outside the reasoning.
        self._forced: deque[int] = deque()
        self._recent = b""  # enough of the text to find a tag that spans tokens
        self._longest_tag = max(map(len, (budget.start, *budget.ends)))
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        if budget.spent is not None:
            self._count_down_to(max(budget.tokens - budget.spent, 0))

    @property
    def forced(self) -> int | None:
        """The token that must come next, or None if the model may choose."""
        return self._forced[0] if self._forced else None

    def accept(self, token: int) -> None:
        """Advances past a token. If it is not the forced one, the rest of the closing is given up."""
        self._decoder.decode(piece := self._budget.spell(token))
        text = self._recent + piece
        self._recent = text[-self._longest_tag :]
        if self._forced:
            if self._forced.popleft() != token or not self._forced:
                self._leave()
        elif self._left is None:
            if self._budget.start in text:
                self._recent = b""
                self._count_down_to(self._budget.tokens)
        elif any(end in text for end in self._budget.ends):
            self._leave()
        else:
            self._count_down_to(self._left - 1)

    def _count_down_to(self, left: int) -> None:
        self._left = left
        is_inside_character = bool(self._decoder.getstate()[0]) and left > 1 - _LONGEST_CHARACTER
        if left <= 0 and not is_inside_character:
            self._forced.extend(self._budget.closing)

    def _leave(self) -> None:
        self._left, self._recent = None, b""
        self._forced.clear()
