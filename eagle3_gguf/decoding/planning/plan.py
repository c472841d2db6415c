"""What each sequence puts into the next pass, and the planner that needs no costs to decide it."""

from typing import NamedTuple, Protocol

from eagle3_gguf.config.limits import MAX_INT32
from eagle3_gguf.decoding.sequence import TokenSequence
from eagle3_gguf.drafters.tree import Tree

# Past this many tokens to read again, a pass has no drafts, or a run of rejections could pile them up.
MAX_UNCOMPUTED = 8


def max_drafts(sequence: TokenSequence, limit: int, sharing: int) -> int:
    """For one of so many sequences in a pass."""
    # llama.cpp splits a recurrent pass wherever lengths differ, and a later part moves the states of an
    # earlier one without the copies that would take its drafts back.
    if sequence.unread > MAX_UNCOMPUTED or (sharing > 1 and sequence.is_recurrent):
        return 0
    # A round always emits one token beyond its accepted drafts, and that one needs room too.
    return min(limit, sequence.room - 1)


class Plan(NamedTuple):
    sequence: TokenSequence
    reading: int  # known tokens, ahead of the tree
    tree: Tree | None  # None while more of the prompt remains
    first_guess: int | None = None  # the drafter's, if it was asked. The tree may leave it out.

    @property
    def size(self) -> int:
        return self.reading + (len(self.tree) if self.tree else 0)


class Planner(Protocol):
    def prepare(self, sequence: TokenSequence, sharing: int) -> None:
        """Do the work on a prompt that the first draft would wait for. So many sequences share the passes."""

    def plan(self, sequences: list[TokenSequence]) -> list[Plan]: ...

    def timed(self, seconds: float) -> None:
        """How long the target took over the last plans."""

    @property
    def plain_seconds(self) -> float:
        """What a pass over one token would take now. 0 if it has no idea."""


def plan_prefill(sequences: list[TokenSequence], free: int, shared_piece: int = MAX_INT32) -> list[Plan]:
    """Fill the rest of a pass with pieces of prompts, the shortest first. While another sequence waits for a
    token from the pass, they take at most `shared_piece` of it."""
    reading = sorted((each for each in sequences if not each.running), key=lambda each: each.unread)
    if len(reading) < len(sequences):
        free = min(free, shared_piece)
    plans = []
    for sequence in reading:
        if free > 0 and sequence.cached < sequence.pause:
            plans.append(Plan(sequence, min(sequence.pause - sequence.cached, free), None))
            free -= plans[-1].reading
        elif free > 0:
            tree = Tree(sequence.tokens[-1:]) if sequence.unread < free else None
            plans.append(Plan(sequence, min(sequence.unread, free), tree))
            free = min(free, shared_piece) - sequence.unread - 1
    return plans
