"""Runs one round of speculative decoding: draft, verify, accept."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from eagle3_gguf.decoding.checkpoints import checkpoint_positions, turn_checkpoints
from eagle3_gguf.decoding.planning.plan import Planner
from eagle3_gguf.decoding.sequence import TokenSequence, common_prefix_length
from eagle3_gguf.decoding.verify import Target, Verified
from eagle3_gguf.drafters.protocol import Drafter, ReadsFirstToken
from eagle3_gguf.drafters.tree import ROOT


def accept(verified: Verified) -> list[int]:
    """Draws from the target at each node, and follows the child that matches. Returns the nodes visited.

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
    """Runs rounds on a target, and keeps the drafter's KV cache in step with the target's."""

    target: Target
    drafter: Drafter | None
    planner: Planner
    # This sees each sequence's part of every pass, while its logits and hidden states can still be read.
    observer: Callable[[Verified], None] | None = None

    def step(self, sequences: list[TokenSequence]) -> None:
        """Runs one pass of the target for some unfinished sequences, each in its own slot."""
        for sequence in sequences:
            # The drafter prefills only now, so that it does not delay the first token.
            if sequence.is_decoding and not sequence.tally.rounds:
                started = time.perf_counter()
                self.planner.prepare(sequence, len(sequences))
                sequence.tally.prompt_seconds += time.perf_counter() - started
        clock = self.target.context.clock
        started, clock.seconds = time.perf_counter(), 0.0
        had_output = [sequence.has_output for sequence in sequences]
        plans = self.planner.plan(sequences)
        planned, reused = time.perf_counter(), self.target.context.graphs_reused
        results = self.target.verify(plans)
        self.planner.timed(time.perf_counter() - planned)
        for verified in results:
            if self.observer:
                self.observer(verified)
            self._advance(verified)
        seconds, reused = time.perf_counter() - started, self.target.context.graphs_reused - reused
        for sequence, was_decoding in zip(sequences, had_output, strict=True):
            if was_decoding:
                sequence.tally.seconds += seconds
                sequence.tally.reused_graphs += reused > 0
                sequence.tally.python_seconds += seconds - clock.seconds
            else:
                sequence.tally.prompt_seconds += seconds

    def _advance(self, verified: Verified) -> None:
        """Accepts one sequence's tokens, rolls back the rest, and tells the drafter what was committed."""
        sequence, tree = verified.plan.sequence, verified.plan.tree
        start, was_decoding = sequence.cached, sequence.has_output
        try:
            path = accept(verified)
        except Exception as error:  # A grammar or a caller's hook failed, which ends only this sequence.
            sequence.error = error
            return
        sequence.cached += self.target.settle(verified, path)
        if tree is None and sequence.cached == sequence.snapshot_at:
            self.target.mark(sequence.slot, turn_checkpoints(sequence))
            if sequence.snapshots_due:
                sequence.snapshot_at = sequence.snapshots_due.pop(0)
        seen, sequence.committed = sequence.committed, start + verified.plan.reading + len(path)
        if self.drafter:
            if not seen and isinstance(self.drafter, ReadsFirstToken):
                self.drafter.open(sequence.slot, sequence.tokens[0])
            following = sequence.tokens[seen + 1 : sequence.committed + 1]
            self.drafter.observe(sequence.slot, following, verified.features(path)[seen - start :])
        if tree is not None and was_decoding:
            sequence.tally.count_round(tree, accepted=len(path) - 1)
            sequence.tally.plain_seconds += len(path) * self.planner.plain_seconds
            if verified.plan.first_guess is not None:
                sequence.tally.count_guess(
                    verified.plan.first_guess == sequence.tokens[verified.root_position + 1]
                )

    def reusable(self, previous: TokenSequence, sequence: TokenSequence) -> int:
        """Returns how many of the positions in the slot of `previous` would serve `sequence`."""
        # The last common token is decoded again, since the drafter pairs each position with the token after
        # it. A sequence with output would draft at once, for which the drafter needs one more new position.
        shared = common_prefix_length(previous.tokens, sequence.tokens) - 1 - sequence.has_output
        return self.target.nearest(previous.slot, min(max(shared, 0), previous.cached))

    def restart(self, sequence: TokenSequence, previous: TokenSequence | None = None) -> None:
        """Fills a sequence's slot with the prefix that it has in common with `previous`, from any slot."""
        kept = self.reusable(previous, sequence) if previous else 0
        if previous and kept and previous.slot != sequence.slot:
            self.target.copy(previous.slot, sequence.slot, kept)
            if self.drafter:
                self.drafter.copy(previous.slot, sequence.slot)
        if sequence.cache_prompt and sequence.is_recurrent:
            sequence.snapshot_at, *sequence.snapshots_due = checkpoint_positions(sequence, kept) or [0]
        if not sequence.has_output:
            sequence.tally.cached_tokens = kept
        sequence.cached = sequence.committed = kept
        self.clear(sequence.slot, kept)

    def cut_back(self, sequence: TokenSequence, length: int) -> None:
        """Rolls a sequence back to at most `length` positions. It must prefill the rest to go on."""
        kept = self.target.nearest(sequence.slot, length)
        sequence.cached = sequence.committed = kept
        self.clear(sequence.slot, kept)

    def clear(self, slot: int, kept: int = 0) -> None:
        self.target.clear(slot, kept)
        if self.drafter:
            self.drafter.truncate(slot, kept)
