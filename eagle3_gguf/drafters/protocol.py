"""What the round loop asks of a drafter."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from eagle3_gguf.config.limits import MAX_DEPTH
from eagle3_gguf.drafters.tree import ROOT, Tree
from eagle3_gguf.llama.batch import Rows

# Tokens that may come next, with their probabilities. The likeliest is first, and there is always one.
Guesses = list[tuple[int, float]]
# A node to guess after: its parent's index among the nodes of the depth before, and its token.
Step = tuple[int, int]


class DraftLimits(NamedTuple):
    """How deep a drafter is worth asking."""

    depth: int = MAX_DEPTH
    in_one_pass: bool = False  # `begin` does the work of every depth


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
        """Guess at the last `count` positions of its lag, or at some of them. Adds the tokens that came."""

    def copy(self, source: int, slot: int) -> None:
        """Make a slot follow what another has observed."""

    def truncate(self, slot: int, length: int) -> None:
        """Forget all but the first `length` positions. Observe another before drafting again."""


@runtime_checkable
class ReadsFirstToken(Protocol):
    """A drafter that also wants the one token that follows no position."""

    def open(self, slot: int, token: int) -> None:
        """Comes before a text's first position is observed."""


def chains(drafter: Drafter, roots: Mapping[int, int], depths: Mapping[int, int]) -> dict[int, Tree]:
    """Follows the best guess after each slot's root, to that slot's depth."""
    guesses = drafter.begin(depths)
    trees = {slot: Tree([root]) for slot, root in roots.items()}
    while guesses:
        for slot, (best, *_) in guesses.items():
            trees[slot].add(len(trees[slot]) - 1, *best)
        steps = {s: [(ROOT, trees[s].tokens[-1])] for s in guesses if len(trees[s]) <= depths[s]}
        guesses = {slot: only for slot, (only,) in drafter.deepen(steps).items()} if steps else {}
    return trees
