"""The `Drafter` for DFlash2 and LiLiCorr. One pass drafts a tree, in which guesses depend on their parent."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from eagle3_gguf.drafters.block.context import Anchor, BlockContext
from eagle3_gguf.drafters.block.drafter import OFF_CHAIN, BlockDrafter
from eagle3_gguf.drafters.block.graph import BlockGraphContext
from eagle3_gguf.drafters.block.lattice_context import Lattice, LatticeContext
from eagle3_gguf.drafters.protocol import NO_GUESS, Guesses, Step
from eagle3_gguf.llama.guess_picker import pick_among


def _guesses_after(lattice: Lattice, row: int, previous: int | None = None) -> Guesses:
    """Returns a row's guesses after the token `previous`, which the first row does not need."""
    if row >= len(lattice.tokens):
        return NO_GUESS
    tokens, scores = lattice.tokens[row], lattice.scores[row]
    for match in np.flatnonzero(lattice.tokens[row - 1] == previous) if row else [0]:
        return pick_among(tokens, scores[match].copy())
    # The lookup can propose a token that was not a candidate.
    return [(token, each * OFF_CHAIN) for token, each in pick_among(tokens, scores.mean(axis=0))]


class LatticeDrafter(BlockDrafter):
    """Follows every node of a tree through its block's lattice."""

    context: LatticeContext

    def __init__(self, context: BlockContext | BlockGraphContext, **sizes: Any) -> None:
        super().__init__(context, **sizes)
        self._walks: dict[int, tuple[Lattice, int]] = {}  # each slot's lattice, and its next row

    def begin(self, slots: Collection[int]) -> dict[int, Guesses]:
        lattices = dict(zip(slots, self.context.lattices(self._anchors(slots), self.depth), strict=True))
        self._walks |= {slot: (lattice, 1) for slot, lattice in lattices.items()}
        return {slot: _guesses_after(lattice, 0) for slot, lattice in lattices.items()}

    def deepen(self, steps: Mapping[int, Sequence[Step]]) -> dict[int, list[Guesses]]:
        deeper = {}
        for slot, its_steps in steps.items():
            lattice, row = self._walks[slot]
            deeper[slot] = [_guesses_after(lattice, row, token) for _, token in its_steps]
            self._walks[slot] = (lattice, row + 1)
        return deeper

    def _first_guesses(self, anchor: Anchor) -> Guesses:
        return _guesses_after(self.context.lattices([anchor], 1)[0], 0)
