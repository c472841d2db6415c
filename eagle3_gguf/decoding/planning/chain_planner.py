"""This module holds the planner that needs no costs: it drafts chains of a fixed depth, or nothing."""

from dataclasses import dataclass

from eagle3_gguf.config.limits import MAX_INT32
from eagle3_gguf.decoding.planning.plan import Plan, max_drafts, plan_prefill
from eagle3_gguf.decoding.sequence import TokenSequence
from eagle3_gguf.drafters.protocol import Drafter
from eagle3_gguf.drafters.tree import Tree


@dataclass(frozen=True)
class ChainPlanner:
    """A `Planner` that drafts to a fixed depth, or decodes plainly if it has no drafter."""

    drafter: Drafter | None
    depth: int
    batch_size: int
    shared_piece: int = MAX_INT32  # see `plan_prefill`
    plain_seconds = 0.0

    def prepare(self, sequence: TokenSequence, sharing: int) -> None:
        if self.drafter:
            self.drafter.catch_up(sequence.slot)

    def plan(self, sequences: list[TokenSequence]) -> list[Plan]:
        running = [sequence for sequence in sequences if sequence.is_decoding]
        depths = {sequence.slot: max_drafts(sequence, self.depth, len(sequences)) for sequence in running}
        wanted = {slot: depth for slot, depth in depths.items() if depth > 0}
        drafts = self.drafter.propose(wanted) if self.drafter and wanted else {}
        trees = [drafts.get(sequence.slot, Tree(sequence.tokens[-1:])) for sequence in running]
        plans = [
            Plan(sequence, sequence.uncomputed, tree, tree.tokens[1] if len(tree) > 1 else None)
            for sequence, tree in zip(running, trees, strict=True)
        ]
        return plans + plan_prefill(
            sequences, self.batch_size - sum(plan.size for plan in plans), self.shared_piece
        )

    def timed(self, seconds: float) -> None:
        pass
