"""What the round loop asks of a drafter."""

from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

from eagle3_gguf.decoding.tree import Tree
from eagle3_gguf.llama.batch import Rows

# Tokens that may come next, with their probabilities. The likeliest is first, and there is always one.
Guesses = list[tuple[int, float]]
# A node to guess after: its parent's index among the nodes of the depth before, and its token.
Step = tuple[int, int]


class Drafter(Protocol):
    """Follows several sequences, each in its own slot. It lags behind them until it is asked."""

    @property
    def width(self) -> int:
        """The most nodes of one slot that `deepen` takes."""

    def observe(self, slot: int, following: list[int], features: Rows) -> None:
        """Take the next settled positions: the target's taps at each, and the token that came after it."""

    def lag(self, slot: int) -> int:
        """How many observed positions it has yet to read."""

    def catch_up(self, slot: int) -> None:
        """Read them now, which the next draft would otherwise do."""

    def begin(self, slots: Collection[int]) -> dict[int, Guesses]:
        """Start a tree at the last token observed in each slot. The root is node 0 of its depth."""

    def deepen(self, steps: Mapping[int, Sequence[Step]]) -> dict[int, list[Guesses]]:
        """Guess after some nodes of the next depth, each given its whole path."""

    def propose(self, depths: Mapping[int, int]) -> dict[int, Tree]:
        """The top-1 chain of the given depth for each slot."""

    def rehearse(self, slot: int, count: int) -> list[tuple[Guesses, int]]:
        """Guess at the last `count` positions of its lag, without catching up. Adds the tokens that came."""

    def copy(self, source: int, slot: int) -> None:
        """Make a slot follow what another has observed."""

    def truncate(self, slot: int, length: int) -> None:
        """Forget all but the first `length` positions. Observe another before drafting again."""
