"""Keeps track of what each cell of our KV cache holds, and makes the attention masks from that."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from eagle3_convert.errors import Eagle3Error

# GPUs' attention kernels want the number of cells to be a multiple of this.
CELL_MULTIPLE = 256
_MASKED = np.uint16(0xFC00)  # the bits of minus infinity as a 16-bit float


class KvCells:
    """Gives each cell a position and a set of lanes. A cell that is in no lane is free."""

    def __init__(self, cells: int, lanes: int) -> None:
        self.count = -(-cells // CELL_MULTIPLE) * CELL_MULTIPLE
        self._absent = np.ones((lanes, self.count), np.bool_)  # whether a lane lacks a cell
        self._positions = np.zeros(self.count, np.int32)
        self._end = 0  # All cells from here on are free.

    @property
    def bytes(self) -> int:
        return self._absent.nbytes + self._positions.nbytes

    @property
    def span(self) -> int:
        """The number of cells that attention must cover. It doubles, so that few graphs are needed."""
        return min(max(1 << (self._end - 1).bit_length(), CELL_MULTIPLE), self.count)

    def place(self, lanes: Sequence[int], positions: Sequence[int]) -> list[int]:
        """Puts each position in a free cell of its lane, and returns those cells."""
        is_free = np.logical_and.reduce(self._absent[:, : self._end + len(lanes)]).tobytes()
        cells, cell = [], -1
        for _ in lanes:
            if (cell := is_free.find(1, cell + 1)) < 0:
                raise Eagle3Error("The drafter's KV cache is full. Raise -c.")
            cells.append(cell)
        self._end = max(cell, is_free.rfind(0)) + 1
        for lane, position, cell in zip(lanes, positions, cells, strict=True):
            self._absent[lane, cell], self._positions[cell] = False, position
        return cells

    def mask(
        self, lanes: Sequence[int], positions: Sequence[int], *, window: int, causal: bool
    ) -> NDArray[np.float16]:
        """Returns a row for each query, with 0 for the cells that it sees and minus infinity elsewhere."""
        span, own = self.span, np.array(positions, np.int32)[:, None]
        hidden, theirs = self._absent[:, :span].take(lanes, axis=0), self._positions[:span]
        if causal:
            hidden |= theirs > own
        if window:
            hidden |= own - theirs >= window
        return (hidden * _MASKED).view(np.float16)

    def cached(self, lane: int) -> int:
        """Returns the position after a lane's last."""
        return int(self._positions[~self._absent[lane]].max(initial=-1)) + 1

    def truncate(self, lane: int, length: int) -> None:
        self._absent[lane, : self._end] |= self._positions[: self._end] >= length

    def forget_before(self, lane: int, start: int) -> None:
        self._absent[lane, : self._end] |= self._positions[: self._end] < start

    def share(self, source: int, destination: int, start: int, stop: int) -> None:
        positions = self._positions[: self._end]
        left_out = self._absent[source, : self._end] | (positions < start) | (positions >= stop)
        self._absent[destination, : self._end] &= left_out
