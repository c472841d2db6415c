"""The `Drafter` for every model that takes one pass for each depth.

Each of its positions pairs the target's hidden states at a token with the token that follows.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Generic, TypeVar

import numpy as np

from eagle3_gguf.drafters.kind import ATTENTION_SINKS, MAX_PIGGYBACKED, SPARE_POSITIONS, DrafterSizes
from eagle3_gguf.drafters.protocol import DraftContext, Guesses, Step, draft_chains
from eagle3_gguf.drafters.tree import Tree
from eagle3_gguf.llama.batch import Batch, Rows

if TYPE_CHECKING:
    from eagle3_gguf.llama.footprint import Footprint


_Context = TypeVar("_Context", bound=DraftContext)


@dataclass
class _Slot:
    """One sequence's window of positions, and the tree that is being drafted for it."""

    lanes: range  # The first holds the committed positions, and the others only branches.
    backup_lane: int | None = None  # This keeps the committed positions while a sliding window hides some.
    tokens: list[int] = field(default_factory=list)
    features: list[Rows] = field(default_factory=list)
    cached: int = 0  # This many are in the KV cache. The rest join the next draft's first pass.
    skipped: int = 0  # the positions that were left out after the attention sinks
    used: set[int] = field(default_factory=set)  # the lanes that the tree has written to
    depth: int = 0
    frontier: list[tuple[int, int]] = field(default_factory=list)  # each deepest node's row and lane


def lanes_per_slot(width: int, sliding_window: int) -> int:
    """Returns a lane for each node of a depth, and a backup lane if there is a sliding window."""
    return width + bool(sliding_window)


def context_sizes(sizes: DrafterSizes, lanes_in_a_slot: int | None = None) -> dict[str, int]:
    """Returns the size arguments of a context that a `SteppingDrafter` can run on."""
    lanes = sizes.slots * (lanes_in_a_slot or sizes.width)
    cells = sizes.positions + sizes.slots * (SPARE_POSITIONS + sizes.width * sizes.depth)
    return {
        "cells": cells,
        "lanes": lanes,
        "batch_size": max(sizes.batch_size, lanes),
        "threads": sizes.threads,
    }


class SteppingDrafter(Generic[_Context]):
    """Drafts trees on a `DraftContext`, whose KV cache holds only committed positions between trees.

    It attends to at most `window` positions. Past that it starts again with half as many: the attention sinks
    and the most recent, joined into one text. So it never meets a distance, or a length, that training on
    short text left out. A context that `selects_rows` takes batches in which only some rows ask for outputs.
    """

    def __init__(
        self,
        context: _Context,
        *,
        width: int,
        window: int,
        sliding_window: int = 0,
        selects_rows: bool = False,
    ) -> None:
        self._selects_rows = selects_rows
        self.context = context
        self.width = width
        self._window, self._sinks = window, min(ATTENTION_SINKS, window // 4)
        self._sliding_window = sliding_window
        self._slots = [
            _Slot(range(lane, lane + width), lane + width if sliding_window else None)
            for lane in range(0, context.lanes, lanes_per_slot(width, sliding_window))
        ]

    @property
    def footprint(self) -> "Footprint":
        return self.context.footprint

    def observe(self, slot: int, following: list[int], features: Rows) -> None:
        state = self._slots[slot]
        state.tokens += following
        state.features.extend(features)
        if len(state.tokens) > self._window:
            middle = slice(self._sinks, self._sinks + len(state.tokens) - self._window // 2)
            del state.tokens[middle], state.features[middle]
            state.skipped += middle.stop - middle.start
            self._uncache(state, self._sinks)
        if state.cached < self._sinks < len(state.tokens):  # Every probe attends to the sinks.
            self._prefill_up_to(slot, self._sinks)

    def lag(self, slot: int) -> int:
        state = self._slots[slot]
        return len(state.tokens) - state.cached

    def catch_up(self, slot: int) -> None:
        self._prefill_up_to(slot, len(self._slots[slot].tokens) - 1)

    def _prefill_up_to(self, slot: int, end: int) -> None:
        while (count := end - self._slots[slot].cached) > 0:
            self._prefill({slot: min(count, self.context.batch_size)}, output=False)

    def _prefill(self, counts: Mapping[int, int], *, output: bool) -> None:
        """Decodes the given number of each slot's oldest waiting positions, teacher-forced."""
        batch, features = Batch(), []
        for slot, count in counts.items():
            state = self._slots[slot]
            self._drop_tree(state)
            start, lane = state.cached, state.lanes[0]
            if output:
                self._slide(state, [lane], start + count - 1)
            batch.extend(
                state.tokens[start : start + count], start, (lane,), output=output and not self._selects_rows
            )
            batch.outputs[-1] = output
            features += state.features[start : start + count]
            state.cached, state.depth, state.frontier = start + count, 0, [(len(batch) - 1, lane)]
        self.context.decode(batch, self.context.encode(np.array(features)))

    def _slide(self, state: _Slot, lanes: Collection[int], position: int) -> None:
        """Hides the positions that a sliding window has left behind at `position`.

        A single layer's keys don't depend on the window, so only the rows with outputs need this.
        """
        if state.backup_lane is not None and position >= self._sliding_window:
            state.used.add(state.backup_lane)
            self.context.share(state.lanes[0], state.backup_lane, 0, state.cached)
            for lane in lanes:
                self.context.forget_before(lane, position - self._sliding_window + 1)

    def begin(self, slots: Collection[int]) -> dict[int, Guesses]:
        if not all(map(self.lag, slots)):
            raise ValueError("a drafter needs a newly observed position to draft from")
        for slot in slots:
            most = math.inf if self._selects_rows else min(MAX_PIGGYBACKED, self._sliding_window or math.inf)
            if self.lag(slot) > min(most, self.context.batch_size // len(slots)):
                self.catch_up(slot)
        self._prefill({slot: self.lag(slot) for slot in slots}, output=True)
        return {slot: self.context.likeliest(self._slots[slot].frontier[0][0]) for slot in slots}

    def deepen(self, steps: Mapping[int, Sequence[Step]]) -> dict[int, list[Guesses]]:
        batch, parent_rows = Batch(), []
        for slot, its_steps in steps.items():
            state, frontier = self._slots[slot], []
            if not state.depth:
                self.context.hold(state.lanes[0])
            parents = [state.frontier[parent][1] for parent, _ in its_steps]
            self._slide(state, set(parents), state.cached + state.depth)
            lanes = self._branch(state, parents)
            for (parent, token), lane in zip(its_steps, lanes, strict=True):
                parent_rows.append(state.frontier[parent][0])
                frontier.append((len(batch), lane))
                batch.add(token, state.cached + state.depth, (lane,), output=True)
            state.depth, state.frontier = state.depth + 1, frontier
        self.context.decode(batch, self.context.states(parent_rows))
        return {
            slot: [self.context.likeliest(row) for row, _ in self._slots[slot].frontier] for slot in steps
        }

    def _branch(self, state: _Slot, parents: list[int]) -> list[int]:
        """Returns a lane for each child. The first keeps its parent's, and the others get a copy."""
        if len(parents) > self.width:
            raise ValueError(f"a depth may have {self.width} nodes, not {len(parents)}")
        spare = (lane for lane in state.lanes if lane not in parents)
        lanes: list[int] = []
        for parent in parents:
            lanes.append(next(spare) if parent in lanes else parent)
            state.used.add(lanes[-1])  # This comes first, so that an interrupt leaks no lane.
            if lanes[-1] != parent:
                self.context.truncate(lanes[-1], 0)
                self.context.share(parent, lanes[-1], 0, state.cached + state.depth)
        return lanes

    def _drop_tree(self, state: _Slot) -> None:
        """Rolls the slot's lanes back to its committed positions."""
        if state.backup_lane is not None and state.backup_lane in state.used:
            self.context.share(state.backup_lane, state.lanes[0], 0, state.cached)
        for lane in state.used:
            self.context.truncate(lane, state.cached if lane == state.lanes[0] else 0)
        state.used.clear()

    def propose(self, depths: Mapping[int, int]) -> dict[int, Tree]:
        trees = draft_chains(
            self, {slot: self._slots[slot].tokens[-1] for slot in depths if self.lag(slot)}, depths
        )
        for slot in depths:
            self._drop_tree(self._slots[slot])
        return trees

    def rehearse(self, slot: int, count: int) -> list[tuple[Guesses, int]]:
        state, batch = self._slots[slot], Batch()
        self._drop_tree(state)
        tokens, lane = state.tokens[-count - 1 :], state.lanes[0]
        state.used.add(lane)
        self.context.hold(lane)
        batch.extend(tokens[:-1], state.cached, (lane,), output=True)
        self.context.decode(batch, self.context.encode(np.array(state.features[-count - 1 : -1])))
        return [(self.context.likeliest(row), token) for row, token in enumerate(tokens[1:])]

    def copy(self, source: int, slot: int) -> None:
        self.truncate(slot, 0)
        original, state = self._slots[source], self._slots[slot]
        self._drop_tree(original)
        state.tokens, state.features = list(original.tokens), list(original.features)
        state.skipped = original.skipped
        if self.context.can_share:
            state.cached = original.cached
            self.context.share(original.lanes[0], state.lanes[0], 0, state.cached)

    def truncate(self, slot: int, length: int) -> None:
        state = self._slots[slot]
        kept = max(length - state.skipped, min(length, self._sinks))
        del state.tokens[kept:], state.features[kept:]
        state.skipped = length - kept
        self._uncache(state, kept)

    def _uncache(self, state: _Slot, kept: int) -> None:
        if kept < state.cached:
            state.cached = kept if self.context.can_return_to(state.lanes[0], kept) else 0
        state.used.add(state.lanes[0])
        self._drop_tree(state)


class WholeTextDrafter(SteppingDrafter[_Context]):
    """A stepping drafter that also reads a text's first token, which it pairs with a zero state."""

    def open(self, slot: int, token: int) -> None:
        self.truncate(slot, 0)
        self.observe(slot, [token], np.zeros((1, self.context.state_width), np.float32))

    def truncate(self, slot: int, length: int) -> None:
        super().truncate(slot, length and length + 1)
