"""The round: draft, verify, accept."""

import time
from dataclasses import dataclass
from itertools import takewhile

from eagle3_gguf.decoding.planner import Planner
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
    planner: Planner

    def step(self, sequences: list[Sequence]) -> None:
        """One pass of the target, shared by unfinished sequences in different slots."""
        clock = self.target.context.clock
        started, clock.seconds = time.perf_counter(), 0.0
        answering = [sequence.answering for sequence in sequences]
        plans = self.planner.plan(sequences)
        planned = time.perf_counter()
        shares = self.target.verify(plans)
        self.planner.timed(time.perf_counter() - planned)
        for verified in shares:
            self._advance(verified)
        seconds = time.perf_counter() - started
        for sequence, was_answering in zip(sequences, answering, strict=True):
            if was_answering:
                sequence.tally.seconds += seconds
                sequence.tally.python_seconds += seconds - clock.seconds
            else:
                sequence.tally.prompt_seconds += seconds

    def _advance(self, verified: Verified) -> None:
        sequence, tree = verified.plan.sequence, verified.plan.tree
        start, was_answering = sequence.cached, sequence.answering
        path = accept(verified)
        kept = path[: self.target.keepable(path)]
        verified.keep(kept)
        sequence.cached += verified.plan.reading + len(kept)
        seen, sequence.settled = sequence.settled, start + verified.plan.reading + len(path)
        if self.drafter:
            following = sequence.tokens[seen + 1 : sequence.settled + 1]
            self.drafter.observe(sequence.slot, following, verified.features(path)[seen - start :])
        if tree is not None and was_answering:
            sequence.tally.count_round(tree, accepted=len(path) - 1)
            if verified.plan.first_guess is not None:
                sequence.tally.count_guess(
                    verified.plan.first_guess == sequence.tokens[verified.root_position + 1]
                )
        elif tree is not None and sequence.finish_reason is None:
            self.planner.prepare(sequence)

    def restart(self, sequence: Sequence, previous: Sequence | None = None) -> None:
        """Give a sequence its slot. Of the `previous` one there, only what starts both of them stays."""
        kept = 0
        if previous is not None and not sequence.answering:
            pairs = zip(previous.tokens, sequence.tokens, strict=False)
            shared = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
            # One less: the drafter pairs each position with the token after it, and the last needs logits.
            kept = min(max(shared - 1, 0), previous.cached)
            if kept < previous.cached and not self.target.context.model.can_roll_back:
                kept = 0
            sequence.tally.cached_tokens = kept
        sequence.cached = sequence.settled = kept
        self.target.clear(sequence.slot, kept)
        if self.drafter:
            self.drafter.truncate(sequence.slot, kept)
