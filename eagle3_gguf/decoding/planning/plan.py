"""This module defines what each sequence puts into the next target pass, and the `Planner` protocol."""

from typing import NamedTuple, Protocol

from eagle3_gguf.config.limits import MAX_INT32
from eagle3_gguf.decoding.sequence import TokenSequence
from eagle3_gguf.drafters.tree import Tree

# After a rejection, a recurrent target may have to decode accepted tokens again. A sequence with more of them
# than this gets no drafts, or a run of rejections could pile them up.
MAX_UNCOMPUTED = 8
# The oldest prompt goes first after shorter ones have overtaken it in this many passes in a row.
MAX_OVERTAKEN = 2


def max_drafts(sequence: TokenSequence, limit: int, sharing: int) -> int:
    """Returns how deep a sequence may draft, up to `limit`, when `sharing` sequences are in the pass."""
    # llama.cpp splits a recurrent pass wherever lengths differ, and a later part moves the states of an
    # earlier one without the snapshots that rolling back its drafts would need.
    if sequence.uncomputed > MAX_UNCOMPUTED or (sharing > 1 and sequence.is_recurrent):
        return 0
    # A round always emits one token beyond its accepted drafts, and that one needs room too.
    return min(limit, sequence.room - 1)


class Plan(NamedTuple):
    """One sequence's part of the next target pass."""

    sequence: TokenSequence
    reading: int  # the number of known tokens to decode ahead of the tree
    tree: Tree | None  # None while the prefill is unfinished
    first_guess: int | None = None  # the drafter's best guess, if it ran. The tree may leave it out.

    @property
    def size(self) -> int:
        return self.reading + (len(self.tree) if self.tree else 0)


class Planner(Protocol):
    """Decides what goes into each target pass."""

    def prepare(self, sequence: TokenSequence, sharing: int) -> None:
        """Does the drafter's prefill, which the first draft would otherwise wait for.

        `sharing` is the number of sequences that are decoded together.
        """

    def plan(self, sequences: list[TokenSequence]) -> list[Plan]:
        """Drafts as needed, and returns the plans for the next pass."""

    def timed(self, seconds: float) -> None:
        """Records how long the target took over the last plans."""

    @property
    def plain_seconds(self) -> float:
        """The time that a pass over one token would take now, or 0 if it is unknown."""


def _prefill_order(sequences: list[TokenSequence]) -> list[TokenSequence]:
    """Orders the prompts by what is left of them, except when the oldest has been overtaken too often."""
    prefilling = [each for each in sequences if not each.is_decoding]
    if not prefilling:
        return []
    oldest = prefilling[0]
    is_due = oldest.overtaken >= MAX_OVERTAKEN
    prefilling.sort(key=lambda each: -1 if is_due and each is oldest else each.uncomputed)
    oldest.overtaken = 0 if prefilling[0] is oldest else oldest.overtaken + 1
    return prefilling


def plan_prefill(sequences: list[TokenSequence], free: int, shared_piece: int = MAX_INT32) -> list[Plan]:
    """Fills the `free` tokens of a pass with chunks of prefill. `sequences` are in order of arrival.

    While another sequence is waiting for a token from the pass, the chunks take at most `shared_piece`
    tokens.
    """
    prefilling = _prefill_order(sequences)
    if len(prefilling) < len(sequences):
        free = min(free, shared_piece)
    plans = []
    for sequence in prefilling:
        if free > 0 and sequence.cached < sequence.snapshot_at:
            plans.append(Plan(sequence, min(sequence.snapshot_at - sequence.cached, free), None))
            free -= plans[-1].reading
        elif free > 0:
            tree = Tree(sequence.tokens[-1:]) if sequence.uncomputed < free else None
            plans.append(Plan(sequence, min(sequence.uncomputed, free), tree))
            free = min(free, shared_piece) - sequence.uncomputed - 1
    return plans
