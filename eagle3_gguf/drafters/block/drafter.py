"""The `Drafter` for DFlash and DSpark, where one pass over the last token and some masks drafts a chain."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from eagle3_gguf.drafters.kind import LONG_WINDOW
from eagle3_gguf.drafters.protocol import NO_GUESS, Guesses, Step, draft_chains
from eagle3_gguf.drafters.tree import Tree
from eagle3_gguf.llama.batch import Rows

if TYPE_CHECKING:  # These load llama.cpp.
    from eagle3_gguf.drafters.block.context import Anchor, BlockContext
    from eagle3_gguf.drafters.block.graph import BlockGraphContext
    from eagle3_gguf.llama.footprint import Footprint

# Hidden states are large, so when more than this many positions wait, all but a probe's worth are cached.
MAX_WAITING, _KEPT_WAITING = 256, 32
OFF_CHAIN = 0.5  # Scores are scaled by this after a token that the drafter did not expect.
_PROBE_STRIDE = 2  # A probe skips positions, because each one takes a pass.


@dataclass
class _Slot:
    cached: int = 0
    # These positions wait to be cached: the target's hidden states at each, and the token after it.
    features: list[Rows] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    anchor: int | None = None  # the last token observed
    # These track the current block: its remaining rows, its last best guess, and the node on its best chain.
    rows: Iterator[Guesses] = field(default_factory=lambda: iter(()))
    best: int = -1
    on_chain: int | None = None


class BlockDrafter:
    """Gives each slot one lane, which between calls holds only the last `window` committed positions."""

    def __init__(
        self,
        context: BlockContext | BlockGraphContext,
        *,
        depth: int | None = None,
        width: int = 1,
        window: int = LONG_WINDOW,
    ) -> None:
        self.context, self.width = context, width
        self._window = min(window, context.facts.window_on_host or window)
        self.depth = min(depth or context.facts.most_drafts, context.facts.most_drafts)
        self._slots = [_Slot() for _ in range(context.lanes)]

    @property
    def footprint(self) -> Footprint:
        return self.context.footprint

    def observe(self, slot: int, following: list[int], features: Rows) -> None:
        state = self._slots[slot]
        state.tokens += following
        state.features.extend(features)
        state.anchor = following[-1] if following else state.anchor
        if len(state.tokens) > MAX_WAITING:
            self._inject({slot: len(state.tokens) - _KEPT_WAITING})

    def lag(self, slot: int) -> int:
        return len(self._slots[slot].tokens)

    def catch_up(self, slot: int) -> None:
        self._inject({slot: self.lag(slot)})

    def _inject(self, counts: Mapping[int, int]) -> None:
        """Caches the given number of each slot's oldest waiting positions, in as few passes as it can."""
        slots = [slot for slot, count in counts.items() for _ in range(count)]
        for first in range(0, len(slots), self.context.batch_size):
            lanes, features = slots[first : first + self.context.batch_size], []
            positions: list[int] = []
            for slot in dict.fromkeys(lanes):
                state, count = self._slots[slot], lanes.count(slot)
                positions += range(state.cached, state.cached + count)
                features += state.features[:count]
                state.cached += count
                del state.tokens[:count], state.features[:count]
            self.context.inject(np.array(features), lanes, positions)
            for slot in set(lanes):
                if (oldest := self._slots[slot].cached - self._window) > 0:
                    self.context.forget_before(slot, oldest)

    def _guesses(self, row: int) -> Guesses:
        guesses = self.context.likeliest(row)
        if not self.context.facts.has_confidence_head:
            return guesses
        (best, probability), *rivals = guesses
        confidence = self.context.confidence(row)
        if not 0 <= confidence <= 1:  # Broken weights must not harm the answer.
            return [(best, 0.0)]
        # The rivals divide the probability that the confidence leaves.
        scale = (1 - confidence) / max(1 - probability, 1e-6)
        return [(best, confidence), *[(token, min(each * scale, confidence)) for token, each in rivals]]

    def _anchors(self, slots: Collection[int]) -> list[Anchor]:
        """Catches the slots up, and returns where each one's block starts."""
        self._inject({slot: self.lag(slot) for slot in slots})
        anchors = []
        for slot in slots:
            if (state := self._slots[slot]).anchor is None:
                raise ValueError("a drafter needs a newly observed position to draft from")
            anchors.append((slot, state.cached, state.anchor))
        return anchors

    def begin(self, slots: Collection[int]) -> dict[int, Guesses]:
        anchors, first = self._anchors(slots), self.context.facts.first_draft_row
        rows = first + self.depth
        at_once = self.context.batch_size // rows
        for start in range(0, len(anchors), at_once):
            self.context.decode_blocks(group := anchors[start : start + at_once], rows)
            for index, (slot, _, _) in enumerate(group):
                guesses = map(self._guesses, range(index * rows + first, (index + 1) * rows))
                # Guesses are picked lazily, unless the next group's pass would overwrite their logits.
                self._slots[slot].rows = iter(list(guesses)) if start + at_once < len(anchors) else guesses
        return {slot: self._next_row(self._slots[slot], on_chain=0) for slot in slots}

    def _next_row(self, state: _Slot, on_chain: int | None) -> Guesses:
        guesses = next(state.rows, NO_GUESS)
        state.best, state.on_chain = guesses[0][0], on_chain
        return guesses

    def deepen(self, steps: Mapping[int, Sequence[Step]]) -> dict[int, list[Guesses]]:
        """Returns the block's next row. It depends on no draft, except the best one under a Markov head."""
        deeper = {}
        for slot, its_steps in steps.items():
            state = self._slots[slot]
            expected = (state.on_chain, state.best)
            on_chain = next((node for node, step in enumerate(its_steps) if step == expected), None)
            guesses = off_chain = self._next_row(state, on_chain)
            if self.context.facts.has_markov_head:
                off_chain = [(token, each * OFF_CHAIN) for token, each in guesses]
            deeper[slot] = [guesses if node == on_chain else off_chain for node in range(len(its_steps))]
        return deeper

    def propose(self, depths: Mapping[int, int]) -> dict[int, Tree]:
        roots = {slot: self._slots[slot].anchor or 0 for slot in depths}
        return draft_chains(self, roots, {slot: min(depth, self.depth) for slot, depth in depths.items()})

    def rehearse(self, slot: int, count: int) -> list[tuple[Guesses, int]]:
        """Probes every other position. It also catches up, since that costs a block drafter little."""
        state, probed = self._slots[slot], []
        for left in range(count, 0, -_PROBE_STRIDE):
            anchor, token = state.tokens[-left - 1], state.tokens[-left]
            self._inject({slot: self.lag(slot) - left})
            probed.append((self._first_guesses((slot, state.cached, anchor)), token))
        return probed

    def _first_guesses(self, anchor: Anchor) -> Guesses:
        row = self.context.facts.first_draft_row
        self.context.decode_blocks([anchor], row + 1)
        return self._guesses(row)

    def copy(self, source: int, slot: int) -> None:
        self.context.truncate(slot, 0)
        original = self._slots[source]
        self._slots[slot] = _Slot(
            original.cached, list(original.features), list(original.tokens), original.anchor
        )
        self.context.share(source, slot, 0, original.cached)

    def truncate(self, slot: int, length: int) -> None:
        state = self._slots[slot]
        state.cached, state.anchor = min(state.cached, length), None
        del state.tokens[length - state.cached :], state.features[length - state.cached :]
        self.context.truncate(slot, state.cached)
