"""The three interfaces of a drafter: its weights, the context that runs them, and the drafting itself."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol, runtime_checkable

from eagle3_convert.readers.gguf_header import GgufHeader
from eagle3_gguf.config.limits import MAX_DEPTH
from eagle3_gguf.drafters.tree import ROOT, Tree
from eagle3_gguf.llama.batch import Batch, Rows

if TYPE_CHECKING:  # These load llama.cpp.
    from eagle3_gguf.llama.devices import Device, Placement
    from eagle3_gguf.llama.footprint import Footprint

# Tokens that may come next, with their probabilities. The likeliest is first, and there is always one.
Guesses = list[tuple[int, float]]
NO_GUESS: Guesses = [(0, 0.0)]  # A drafter returns this when it has nothing to propose.
# A node to expand: its parent's index among the nodes of the depth before, and its token.
Step = tuple[int, int]


class DraftLimits(NamedTuple):
    """Says how deep a drafter can draft, and whether each depth takes a pass."""

    depth: int = MAX_DEPTH
    in_one_pass: bool = False  # whether `begin` does the work of every depth


class DraftModel(Protocol):
    """A drafter's weights, as loading sees them. `LlamaModel` is one, but llama.cpp need not load them."""

    path: Path
    header: GgufHeader
    has_head: bool  # whether the file's MTP head was loaded
    trained_context: int
    placement: Placement
    devices: tuple[Device, ...]  # empty on the CPU
    footprint: Footprint  # filled in only by a dry load

    @property
    def device(self) -> str:
        """A description of the hardware that it runs on."""

    def close(self) -> None:
        """Frees the weights, and every context that was made from them."""


class DraftContext(Protocol):
    """A KV cache and the passes over it, for a drafter that takes one pass for each depth.

    `SteppingDrafter` needs nothing more. A lane is a sequence id, and a row is an index in the last batch.
    """

    lanes: int
    batch_size: int
    state_width: int  # of the hidden state that goes with each token
    can_share: bool  # whether `share` works
    footprint: Footprint  # filled in only for a dry model

    def encode(self, features: Rows) -> Rows:
        """Returns the drafter's input states for some of the target's hidden states."""

    def decode(self, batch: Batch, states: Rows) -> None:
        """Runs one pass over tokens and their states. The batch asks for every output or for none."""

    def likeliest(self, row: int) -> Guesses:
        """Returns the guesses for the token that follows a row."""

    def states(self, rows: Sequence[int]) -> Rows:
        """Returns the output states of some rows, which are the inputs of the next depth."""

    def hold(self, lane: int) -> None:
        """Announces that the lane will be rolled back to its present length."""

    def can_return_to(self, lane: int, length: int) -> bool:
        """Returns whether a lane could go on from its first `length` positions."""

    def truncate(self, lane: int, length: int) -> None:
        """Rolls a lane back to its first `length` positions."""

    def forget_before(self, lane: int, start: int) -> None:
        """Removes a lane's positions before `start`."""

    def share(self, source: int, destination: int, start: int, stop: int) -> None:
        """Adds a range of one lane's positions to another lane."""


class Drafter(Protocol):
    """Proposes continuations for several sequences, each in its own slot.

    It is told of every committed position, but it does no work on them until it is asked to.
    """

    @property
    def width(self) -> int:
        """The most nodes of one slot that `deepen` takes."""

    @property
    def footprint(self) -> Footprint:
        """The memory that its context would take, if its model is dry."""

    def observe(self, slot: int, following: list[int], features: Rows) -> None:
        """Takes the next committed positions: the target's hidden states at each, and the token after it."""

    def lag(self, slot: int) -> int:
        """Returns how many observed positions are not in its KV cache yet."""

    def catch_up(self, slot: int) -> None:
        """Prefills those positions now. Otherwise the next draft does it."""

    def begin(self, slots: Collection[int]) -> dict[int, Guesses]:
        """Starts a tree at the last token observed in each slot. The root is node 0 of its depth."""

    def deepen(self, steps: Mapping[int, Sequence[Step]]) -> dict[int, list[Guesses]]:
        """Expands some nodes of the next depth, each given its whole path."""

    def propose(self, depths: Mapping[int, int]) -> dict[int, Tree]:
        """Returns the top-1 chain of the given depth for each slot."""

    def rehearse(self, slot: int, count: int) -> list[tuple[Guesses, int]]:
        """Guesses at some or all of the last `count` positions of its lag, to probe how well it would do.

        Each position's guesses come with the token that really followed.
        """

    def copy(self, source: int, slot: int) -> None:
        """Makes a slot hold what another has observed."""

    def truncate(self, slot: int, length: int) -> None:
        """Forgets all but the first `length` positions. Another must be observed before the next draft."""


@runtime_checkable
class ReadsFirstToken(Protocol):
    """A drafter that also wants a text's first token, which follows no position."""

    def open(self, slot: int, token: int) -> None:
        """Starts a text. This comes before its first position is observed."""


@runtime_checkable
class DeclinesText(Protocol):
    """A drafter that can tell from a text alone, with no pass, that its guesses would be poor."""

    def declines(self, slot: int) -> bool:
        """Returns whether the planner should leave it out of this slot's next round."""


def draft_chains(drafter: Drafter, roots: Mapping[int, int], depths: Mapping[int, int]) -> dict[int, Tree]:
    """Follows the best guess after each slot's root, to that slot's depth."""
    guesses = drafter.begin(depths)
    trees = {slot: Tree([root]) for slot, root in roots.items()}
    while guesses:
        for slot, (best, *_) in guesses.items():
            trees[slot].add(len(trees[slot]) - 1, *best)
        steps = {s: [(ROOT, trees[s].tokens[-1])] for s in guesses if len(trees[s]) <= depths[s]}
        guesses = {slot: only for slot, (only,) in drafter.deepen(steps).items()} if steps else {}
    return trees
