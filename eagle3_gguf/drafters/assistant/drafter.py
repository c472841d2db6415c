"""The drafter for Gemma 4's assistant.

A pass takes a token and the hidden state before it, and attends to the target's keys and values of the
committed text. It never attends to other drafts, and every depth stays at the root's position. So a node
needs only its parent's state, and a whole depth of a tree runs on one lane.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from eagle3_gguf.drafters.protocol import Guesses, Step, draft_chains
from eagle3_gguf.drafters.tree import Tree
from eagle3_gguf.llama.batch import Batch, Rows

if TYPE_CHECKING:
    from eagle3_gguf.drafters.assistant.context import AssistantContext
    from eagle3_gguf.llama.footprint import Footprint


@dataclass
class _Slot:
    """The last position that one sequence has committed, and the tree that is being drafted for it."""

    lane: int  # the first of the target's lanes for this slot
    root: int = 0
    state: Rows = field(default_factory=lambda: np.empty(0, np.float32))  # the target's, before the root
    lag: int = 0  # the positions observed since it last drafted
    frontier: range = range(0)  # the rows of the deepest nodes in the last pass
    probe: Guesses | None = None  # a probe's guesses, until the token that they were for is observed


class AssistantDrafter:
    """Drafts trees from the target's KV cache, which must hold just the positions that were observed."""

    def __init__(self, context: AssistantContext, *, slots: int, width: int) -> None:
        self.context, self.width = context, width
        self._slots = [_Slot(slot * (context.lanes // slots)) for slot in range(slots)]
        self._probed: list[tuple[Guesses, int]] = []

    @property
    def footprint(self) -> Footprint:
        return self.context.footprint

    def observe(self, slot: int, following: list[int], features: Rows) -> None:
        if not following:
            return
        state = self._slots[slot]
        if state.probe:
            self._probed.append((state.probe, following[0]))
        state.root, state.state, state.probe = following[-1], features[-1].copy(), None
        state.lag += len(following)

    def lag(self, slot: int) -> int:
        return self._slots[slot].lag

    def catch_up(self, slot: int) -> None:
        """Has nothing to prefill, since the target has done that."""
        self._slots[slot].lag = min(self._slots[slot].lag, 1)

    def _expand(self, tokens: Mapping[int, list[int]], states: Rows) -> dict[int, list[Guesses]]:
        """Runs one pass over each slot's tokens, which become its deepest nodes."""
        batch = Batch()
        for slot, its_tokens in tokens.items():
            state = self._slots[slot]
            state.frontier = range(len(batch), len(batch) + len(its_tokens))
            position = self.context.cached(state.lane)
            for token in its_tokens:
                batch.add(token, position, (state.lane,), output=True)
        self.context.decode(batch, states)
        return {slot: [self.context.likeliest(row) for row in self._slots[slot].frontier] for slot in tokens}

    def begin(self, slots: Collection[int]) -> dict[int, Guesses]:
        if not all(map(self.lag, slots)):
            raise ValueError("a drafter needs a newly observed position to draft from")
        for slot in slots:
            self._slots[slot].lag = 0
        roots = {slot: [self._slots[slot].root] for slot in slots}
        guesses = self._expand(roots, np.array([self._slots[slot].state for slot in slots]))
        return {slot: only for slot, (only,) in guesses.items()}

    def deepen(self, steps: Mapping[int, Sequence[Step]]) -> dict[int, list[Guesses]]:
        parents = [self._slots[slot].frontier[parent] for slot in steps for parent, _ in steps[slot]]
        tokens = {slot: [token for _, token in its_steps] for slot, its_steps in steps.items()}
        return self._expand(tokens, self.context.states(parents))

    def propose(self, depths: Mapping[int, int]) -> dict[int, Tree]:
        return draft_chains(self, {slot: self._slots[slot].root for slot in depths}, depths)

    def rehearse(self, slot: int, count: int) -> list[tuple[Guesses, int]]:
        """Guesses at the next token, and returns the earlier probes whose tokens have arrived since.

        The target's cache has moved past the positions of the lag, so the assistant cannot go back to them.
        """
        self._slots[slot].probe = self.begin([slot])[slot]
        probed, self._probed = self._probed[-count:], []
        return probed

    def copy(self, source: int, slot: int) -> None:
        """Has nothing to copy, since the target has shared its cells."""
        self.truncate(slot, 0)

    def truncate(self, slot: int, length: int) -> None:
        self._slots[slot] = _Slot(self._slots[slot].lane)
