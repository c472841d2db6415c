"""The llama.cpp context of DFlash2 and LiLiCorr, whose passes give a lattice in place of logits."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from eagle3_gguf.drafters.block.context import Anchor, BlockContext
from eagle3_gguf.llama.batch import Rows
from eagle3_gguf.llama.output_arrays import floats_at, states_at
from eagle3_gguf.process.library import lib


class Lattice(NamedTuple):
    """The candidates of a block's drafting rows, each scored after every candidate of the row before."""

    tokens: NDArray[np.int32]  # [row, candidate]
    scores: Rows  # [row, previous candidate, candidate]; the anchor is the first row's previous candidate 0


class LatticeContext(BlockContext):
    """Reads lattices from llama.cpp's hidden-state output, where a row holds tokens and then scores.

    LiLiCorr's scorer also takes the fused hidden state of the position before the block. So this keeps the
    last one that was injected in each lane.
    """

    def _first_pass(self) -> None:
        self._last_states = np.zeros((self.lanes, self.state_width), np.float32)
        lib.llama_set_embeddings_nextn(self.pointer, True, False)  # Rows with no logits have this output too.
        lib.llama_set_causal_attn(self.pointer, self.facts.is_causal)
        self._decode_blocks([(0, 0, 0)], self._rows_for(1), output=True)

    def _rows_for(self, drafts: int) -> int:
        return self.facts.block_size if self.facts.needs_whole_block else drafts + 1

    def _block_states(self, anchors: Sequence[Anchor], rows: int) -> Rows | None:
        if not self.state_width:
            return None
        return self._last_states[[lane for lane, _, _ in anchors]].repeat(rows, axis=0)

    def _output_states(self, rows: int) -> Rows:
        return floats_at(self.clock.call(states_at, self.pointer), rows, self.model.width)

    def inject(self, features: Rows, lanes: Sequence[int], positions: Sequence[int]) -> None:
        super().inject(features, lanes, positions)
        if self.state_width:
            last_rows = {lane: row for row, lane in enumerate(lanes)}
            self._last_states[list(last_rows)] = self._output_states(len(lanes))[list(last_rows.values())]

    def share(self, source: int, destination: int, start: int, stop: int) -> None:
        super().share(source, destination, start, stop)
        self._last_states[destination] = self._last_states[source]

    def lattices(self, anchors: Sequence[Anchor], drafts: int) -> list[Lattice]:
        """Runs a block after each anchor, in as few passes as it can, and returns its first `drafts` rows."""
        if not 0 < drafts <= self.facts.most_drafts:
            raise ValueError(f"a block holds 1 to {self.facts.most_drafts} drafts")
        rows = self._rows_for(drafts)
        at_once, count, found = self.batch_size // rows, self.facts.candidates, []
        for start in range(0, len(anchors), at_once):
            group = anchors[start : start + at_once]
            self._decode_blocks(group, rows, output=False)
            blocks = self._output_states(len(group) * rows).reshape(len(group), rows, -1)
            for block in blocks[:, 1 : drafts + 1, : count * (count + 1)]:
                scores = block[:, count:].reshape(drafts, count, count).copy()
                found.append(Lattice(block[:, :count].astype(np.int32), scores))
        return found
