"""What each sequence puts into the next pass, and the planner that needs no costs to decide it."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from eagle3_gguf.decoding.sequence import Sequence
from eagle3_gguf.decoding.tree import Tree
from eagle3_gguf.drafters.protocol import Drafter
from eagle3_gguf.settings import MAX_INT32

# Past this many tokens to read again, a pass has no drafts, or a run of rejections could pile them up.
MAX_UNREAD = 8


def most_drafts(sequence: Sequence, limit: int, sharing: int) -> int:
    """For one of so many sequences in a pass."""
    # llama.cpp splits a recurrent pass wherever lengths differ, and a later part moves the states of an
    # earlier one without the copies that would take its drafts back.
    if sequence.unread > MAX_UNREAD or (sharing > 1 and sequence.is_recurrent):
        return 0
    # A round always emits one token beyond its accepted drafts, and that one needs room too.
    return min(limit, sequence.room - 1)


class Plan(NamedTuple):
    sequence: Sequence
    reading: int  # known tokens, ahead of the tree
    tree: Tree | None  # None while more of the prompt remains
    first_guess: int | None = None  # the drafter's, if it was asked. The tree may leave it out.

    @property
    def size(self) -> int:
        return self.reading + (len(self.tree) if self.tree else 0)


class Planner(Protocol):
    def prepare(self, sequence: Sequence, sharing: int) -> None:
        """Do the work on a prompt that the first draft would wait for. So many sequences share the passes."""

    def plan(self, sequences: list[Sequence]) -> list[Plan]: ...

    def timed(self, seconds: float) -> None:
        """How long the target took over the last plans."""

    @property
    def plain_seconds(self) -> float:
        """What a pass over one token would take now. 0 if it has no idea."""


def plan_prompts(sequences: list[Sequence], free: int, shared_piece: int = MAX_INT32) -> list[Plan]:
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


@dataclass(frozen=True)
class ChainPlanner:
    """Drafts to a fixed depth, or with no drafter decodes plainly."""

    drafter: Drafter | None
    depth: int
    batch_size: int
    shared_piece: int = MAX_INT32
    plain_seconds = 0.0

    def prepare(self, sequence: Sequence, sharing: int) -> None:
        if self.drafter:
            self.drafter.catch_up(sequence.slot)

    def plan(self, sequences: list[Sequence]) -> list[Plan]:
        running = [sequence for sequence in sequences if sequence.running]
        depths = {sequence.slot: most_drafts(sequence, self.depth, len(sequences)) for sequence in running}
        wanted = {slot: depth for slot, depth in depths.items() if depth > 0}
        drafts = self.drafter.propose(wanted) if self.drafter and wanted else {}
        trees = [drafts.get(sequence.slot, Tree(sequence.tokens[-1:])) for sequence in running]
        plans = [
            Plan(sequence, sequence.unread, tree, tree.tokens[1] if len(tree) > 1 else None)
            for sequence, tree in zip(running, trees, strict=True)
        ]
        return plans + plan_prompts(
            sequences, self.batch_size - sum(plan.size for plan in plans), self.shared_piece
        )

    def timed(self, seconds: float) -> None:
        pass
