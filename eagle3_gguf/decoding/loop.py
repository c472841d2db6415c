"""The round: draft, verify, accept."""

import time
from dataclasses import dataclass

from eagle3_gguf.decoding.planner import ChainPlanner
from eagle3_gguf.decoding.sequence import Sequence
from eagle3_gguf.decoding.tree import ROOT
from eagle3_gguf.decoding.verify import Target, Verified
from eagle3_gguf.drafters.protocol import Drafter


def accept(verified: Verified) -> list[int]:
    """Draw from the target at each node, and follow the child that matches. Returns the nodes drawn at.

    Every emitted token is the target's own draw, so this is exact at any temperature, and the sampler never
    sees a rejected token.
    """
    sequence, tree = verified.plan.sequence, verified.plan.tree
    path: list[int] = []
    node: int | None = ROOT
    while tree is not None and node is not None and sequence.finish_reason is None:
        path.append(node)
        sequence.emit(token := verified.draw(node))
        node = tree.child(node, token)
    return path


@dataclass(frozen=True)
class Decoder:
    target: Target
    drafter: Drafter | None
    planner: ChainPlanner

    def step(self, sequences: list[Sequence]) -> None:
        """One pass of the target, shared by unfinished sequences in different slots."""
        started = time.perf_counter()
        answering = [sequence.answering for sequence in sequences]
        for verified in self.target.verify(self.planner.plan(sequences)):
            self._advance(verified)
        seconds = time.perf_counter() - started
        for sequence, was_answering in zip(sequences, answering, strict=True):
            if was_answering:
                sequence.tally.seconds += seconds
            else:
                sequence.tally.prompt_seconds += seconds

    def _advance(self, verified: Verified) -> None:
        sequence, tree = verified.plan.sequence, verified.plan.tree
        start, was_answering = sequence.cached, sequence.answering
        path = accept(verified)
        verified.keep(path)
        sequence.cached += verified.plan.reading + len(path)
        if self.drafter:
            following = sequence.tokens[start + 1 : sequence.cached + 1]
            self.drafter.observe(sequence.slot, following, verified.features(path))
        if tree is not None and was_answering:
            sequence.tally.count_round(tree, accepted=len(path) - 1)

    def restart(self, sequence: Sequence) -> None:
        """Empty a sequence's slot, so that the next steps read it from its first token."""
        sequence.cached = 0
        self.target.clear(sequence.slot)
        if self.drafter:
            self.drafter.truncate(sequence.slot, 0)
