"""Decides what each sequence puts into the next pass."""

from dataclasses import dataclass

from eagle3_gguf.decoding.sequence import Sequence
from eagle3_gguf.decoding.tree import Tree
from eagle3_gguf.drafters.protocol import Drafter


@dataclass(frozen=True)
class Plan:
    sequence: Sequence
    reading: int  # known tokens, ahead of the tree
    tree: Tree | None  # None while more of the prompt remains


@dataclass(frozen=True)
class ChainPlanner:
    """Drafts to a fixed depth, and fills the rest of the pass with pieces of prompts."""

    drafter: Drafter | None
    depth: int
    batch_size: int

    def plan(self, sequences: list[Sequence]) -> list[Plan]:
        running = [sequence for sequence in sequences if sequence.answering and not sequence.unread]
        # A round always emits one token beyond its accepted drafts, and that one needs room too.
        depths = {sequence.slot: min(self.depth, sequence.room - 1) for sequence in running}
        wanted = {slot: depth for slot, depth in depths.items() if depth > 0}
        drafts = self.drafter.propose(wanted) if self.drafter and wanted else {}
        trees = [drafts.get(sequence.slot, Tree(sequence.tokens[-1:])) for sequence in running]
        plans = [Plan(sequence, 0, tree) for sequence, tree in zip(running, trees, strict=True)]

        free = self.batch_size - sum(map(len, trees))
        for sequence in sequences:
            if free > 0 and sequence.slot not in depths:
                tree = Tree(sequence.tokens[-1:]) if sequence.unread < free else None
                plans.append(Plan(sequence, min(sequence.unread, free), tree))
                free -= sequence.unread + 1
        return plans
