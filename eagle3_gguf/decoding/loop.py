"""The round: draft, verify, accept."""

import time
from dataclasses import dataclass

from eagle3_gguf.decoding.planning.plan import Planner
from eagle3_gguf.decoding.sequence import TokenSequence, common_prefix_length
from eagle3_gguf.decoding.verify import Target, Verified
from eagle3_gguf.drafters.protocol import Drafter, ReadsFirstToken
from eagle3_gguf.drafters.tree import ROOT

# Tokens at the end of a prompt that the next turn's may not share, such as an opened <think>.
_REWRITTEN = 8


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

    def step(self, sequences: list[TokenSequence]) -> None:
        """One pass of the target, shared by unfinished sequences in different slots."""
        for sequence in sequences:
            # Not at the end of its prompt, which would hold its first token up.
            if sequence.is_decoding and not sequence.tally.rounds:
                started = time.perf_counter()
                self.planner.prepare(sequence, len(sequences))
                sequence.tally.prompt_seconds += time.perf_counter() - started
        clock = self.target.context.clock
        started, clock.seconds = time.perf_counter(), 0.0
        answering = [sequence.has_output for sequence in sequences]
        plans = self.planner.plan(sequences)
        planned, reused = time.perf_counter(), self.target.context.graphs_reused
        shares = self.target.verify(plans)
        self.planner.timed(time.perf_counter() - planned)
        for verified in shares:
            self._advance(verified)
        seconds, reused = time.perf_counter() - started, self.target.context.graphs_reused - reused
        for sequence, was_answering in zip(sequences, answering, strict=True):
            if was_answering:
                sequence.tally.seconds += seconds
                sequence.tally.reused_graphs += reused > 0
                sequence.tally.python_seconds += seconds - clock.seconds
            else:
                sequence.tally.prompt_seconds += seconds

    def _advance(self, verified: Verified) -> None:
        sequence, tree = verified.plan.sequence, verified.plan.tree
        start, was_answering = sequence.cached, sequence.has_output
        try:
            path = accept(verified)
        except Exception as error:  # from its grammar or its caller's hooks, so the others may go on
            sequence.error = error
            return
        sequence.cached += self.target.settle(verified, path)
        if tree is None and sequence.cached == sequence.snapshot_at:
            self.target.mark(sequence.slot)
        seen, sequence.committed = sequence.committed, start + verified.plan.reading + len(path)
        if self.drafter:
            if not seen and isinstance(self.drafter, ReadsFirstToken):
                self.drafter.open(sequence.slot, sequence.tokens[0])
            following = sequence.tokens[seen + 1 : sequence.committed + 1]
            self.drafter.observe(sequence.slot, following, verified.features(path)[seen - start :])
        if tree is not None and was_answering:
            sequence.tally.count_round(tree, accepted=len(path) - 1)
            sequence.tally.plain_seconds += len(path) * self.planner.plain_seconds
            if verified.plan.first_guess is not None:
                sequence.tally.count_guess(
                    verified.plan.first_guess == sequence.tokens[verified.root_position + 1]
                )

    def reusable(self, previous: TokenSequence, sequence: TokenSequence) -> int:
        """How many of the positions in the slot of `previous` would serve `sequence`."""
        # One less: the drafter pairs each position with the token after it, and the last needs logits. A
        # sequence that is answering would draft at once, for which the drafter needs one more to read.
        shared = common_prefix_length(previous.tokens, sequence.tokens) - 1 - sequence.has_output
        return self.target.nearest(previous.slot, min(max(shared, 0), previous.cached))

    def restart(self, sequence: TokenSequence, previous: TokenSequence | None = None) -> None:
        """Give a sequence its slot, holding what starts both it and `previous`, which may be in another."""
        kept = self.reusable(previous, sequence) if previous else 0
        if previous and kept and previous.slot != sequence.slot:
            self.target.copy(previous.slot, sequence.slot, kept)
            if self.drafter:
                self.drafter.copy(previous.slot, sequence.slot)
        if sequence.cache_prompt and sequence.is_recurrent:
            sequence.snapshot_at = max(sequence.prompt_length - _REWRITTEN, 0)
        if not sequence.has_output:
            sequence.tally.cached_tokens = kept
        sequence.cached = sequence.committed = kept
        self.clear(sequence.slot, kept)

    def cut_back(self, sequence: TokenSequence, length: int) -> None:
        """Free its cells past `length`, or all if it must be. It can still go on, by reading again."""
        kept = self.target.nearest(sequence.slot, length)
        sequence.cached = sequence.committed = kept
        self.clear(sequence.slot, kept)

    def clear(self, slot: int, kept: int = 0) -> None:
        self.target.clear(slot, kept)
        if self.drafter:
            self.drafter.truncate(slot, kept)
