"""Runs one pass of the target over every sequence's tree, and the rollback that follows."""

import time
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from eagle3_gguf.decoding.checkpoints import Checkpoints, Snapshot
from eagle3_gguf.decoding.planning.plan import Plan
from eagle3_gguf.drafters.tree import ROOT
from eagle3_gguf.llama.batch import Batch, Rows
from eagle3_gguf.llama.target_context import TargetContext


class Verified(NamedTuple):
    """One sequence's part of a pass. Its rows are fetched on demand, and only until the next pass."""

    plan: Plan
    context: TargetContext
    root_row: int
    root_position: int
    lanes: range
    node_lanes: Sequence[Sequence[int]]

    def logits(self, node: int) -> Rows:
        return self.context.logits(self.root_row + node)

    def draw(self, node: int) -> int:
        return self.plan.sequence.draw(self.context, self.root_row + node)

    def features(self, path: list[int]) -> Rows:
        """Returns the hidden states of the tokens that were prefilled, and then those of the path."""
        root = self.root_row
        if not self.context.taps:
            return np.empty((self.plan.reading + len(path), 0), np.float32)
        return self.context.features(
            [*range(root - self.plan.reading, root), *[root + node for node in path]]
        )

    def keep(self, path: list[int]) -> None:
        """Leaves every lane as if only the path had been decoded."""
        if len(path) == len(self.node_lanes):
            return
        holders, end = self.node_lanes[path[-1]], self.root_position + len(path)
        for lane in self.lanes:
            if lane in holders:
                self.context.truncate(lane, end)
            else:
                self.context.truncate(lane, self.root_position + 1)
                self.context.share(holders[0], lane, self.root_position + 1, end)


class Target:
    """Verifies trees on a target's context. Each slot owns a lane for each leaf that a tree may have.

    Between rounds each of those lanes holds the whole sequence, so a round touches only its own positions.
    Attention is not batch-invariant if it sums in the order of the cells. So with `in_order`, or with several
    slots, our kernels are told each pass's sequences, and sum in the order of the positions.
    """

    def __init__(self, context: TargetContext, slots: int, *, in_order: bool = False) -> None:
        self.context = context
        self._in_order = in_order
        self.slots = slots
        self._leaves = context.lanes // slots
        self._snapshots: dict[int, Snapshot] = {}  # recurrent states by slot, from before the last pass
        self.checkpoints = Checkpoints()

    def _lanes(self, slot: int) -> range:
        return range(slot * self._leaves, (slot + 1) * self._leaves)

    def verify(self, plans: list[Plan]) -> list[Verified]:
        """Runs one pass over every plan's prefill and tree."""
        batch = Batch()
        verified = [self._add(batch, plan) for plan in plans]
        if not self.context.model.can_roll_back:
            too_deep = [plan for plan in plans if plan.tree and len(plan.tree) > self.context.undo_depth + 1]
            self._snapshots = {plan.sequence.slot: self._save(plan.sequence.slot) for plan in too_deep}
        if self.slots > 1 or self._in_order:
            batch.shares = [(plan.size, plan.sequence.cached) for plan in plans]
        batch.top_k = max([plan.sequence.top_k_needed for plan in plans])
        self.context.decode(batch)
        self.context.wait()
        return verified

    def settle(self, verified: Verified, path: list[int]) -> int:
        """Rolls back the drafts that are not on `path`. Returns how many positions the slot has gained."""
        slot = verified.plan.sequence.slot
        if slot in self._snapshots and len(path) < len(verified.node_lanes):
            self._restore(slot, self._snapshots[slot])
            return 0
        verified.keep(kept := path[: self.keepable(path)])
        return verified.plan.reading + len(kept)

    def keepable(self, path: list[int]) -> int:
        """Returns the number of accepted tokens that can stay in the KV cache, which is all of them."""
        return len(path)

    def time_pass(self, size: int) -> float:
        """Times a pass over `size` tokens in an empty KV cache. The tokens vary, to use several experts."""
        batch, vocabulary = Batch(top_k=1), self.context.model.vocabulary_size
        tokens = [(1000 + 37 * position) % vocabulary for position in range(size)]
        batch.extend(tokens, 0, self._lanes(0), output=True)
        started = time.perf_counter()
        self.context.decode(batch)
        self.context.wait()
        seconds = time.perf_counter() - started
        self.clear(0)
        return seconds

    def _add(self, batch: Batch, plan: Plan) -> Verified:
        sequence, tree, lanes = plan.sequence, plan.tree, self._lanes(plan.sequence.slot)
        root_position = sequence.cached + plan.reading
        # Tokens that are decoded again get outputs too, so that llama.cpp can reuse a graph of that size.
        if prefill := sequence.tokens[sequence.cached : root_position]:
            batch.extend(prefill, sequence.cached, lanes, output=sequence.is_decoding)
        root_row = len(batch)
        node_lanes: list[Sequence[int]] = []
        if tree is not None and tree.is_chain:
            node_lanes = [lanes] * len(tree)
            batch.extend(tree.tokens, root_position, lanes, output=True)
        elif tree is not None:
            below = tree.leaves_below()
            if len(below[ROOT]) > len(lanes):
                raise ValueError(f"a tree may have {len(lanes)} leaves, not {len(below[ROOT])}")
            # Spare lanes follow the first leaf, which is the likeliest.
            spare = list(lanes[len(below[ROOT]) :])
            node_lanes = [
                [lanes[leaf] for leaf in leaves] + (spare if 0 in leaves else []) for leaves in below
            ]
            for token, depth, its_lanes in zip(tree.tokens, tree.depths, node_lanes, strict=True):
                batch.add(token, root_position + depth, its_lanes, output=True)
        return Verified(plan, self.context, root_row, root_position, lanes, node_lanes)

    def _save(self, slot: int) -> Snapshot:
        lane = self._lanes(slot)[0]
        return Snapshot(self.context.cached(lane), self.context.save_state(lane))

    def _restore(self, slot: int, saved: Snapshot) -> None:
        self.context.restore_state(lane := self._lanes(slot)[0], saved.state)
        self.context.truncate(lane, saved.length)

    def mark(self, slot: int, pinned: Collection[int] = ()) -> None:
        """Takes a checkpoint that a recurrent slot can return to. `pinned` is as in `Checkpoints.add`."""
        self.checkpoints.add(slot, self._save(slot), pinned)

    def nearest(self, slot: int, length: int) -> int:
        """Returns the most positions, up to `length`, that a slot could go on from."""
        if self.context.can_return_to(self._lanes(slot)[0], length):
            return length
        return saved.length if (saved := self.checkpoints.latest(slot, length)) else 0

    def copy(self, source: int, slot: int, length: int) -> None:
        """Makes a slot hold the first `length` positions of another, in the same cells."""
        self.clear(slot)
        for lane in self._lanes(slot):
            self.context.share(self._lanes(source)[0], lane, 0, length)

    def clear(self, slot: int, kept: int = 0) -> None:
        """Rolls a slot back to its first `kept` positions."""
        self.checkpoints.drop_after(slot, kept)
        if (saved := self.checkpoints.latest(slot, kept)) and saved.length == kept:
            self._restore(slot, saved)
        for lane in self._lanes(slot):
            self.context.truncate(lane, kept)
