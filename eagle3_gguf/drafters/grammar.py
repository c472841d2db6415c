"""What the planner needs of a grammar, to draft the text that it forces."""

from typing import NamedTuple, Protocol, runtime_checkable


class Forced(NamedTuple):
    """A token that spells text which a grammar forces."""

    token: int
    is_inside: bool  # whether the forced text goes on after it, so that no free text could merge with it


class GrammarScout(Protocol):
    """Walks ahead of an answer through its grammar. It has its own state, so it cannot change the answer."""

    def commit(self, tokens: list[int]) -> None:
        """Rolls back every `advance`, and then follows the tokens that the answer has gained."""

    def advance(self, token: int) -> bool:
        """Follows a draft token, if the grammar allows it. Returns whether it does."""

    def forced(self) -> Forced | None:
        """Returns the likeliest first token of the text that must come next, if there is such text."""


@runtime_checkable
class HasScout(Protocol):
    """A constraint that can say what it forces."""

    def scout(self) -> GrammarScout | None:
        """Returns a scout at the start of the grammar."""
