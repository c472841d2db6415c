"""This module tells the kernels which sequences a pass holds. See `src/cell_map.c`."""

import ctypes
from collections.abc import Sequence
from itertools import chain

# One sequence's part of a pass is its number of tokens there, and the position of the first.
BatchSpan = tuple[int, int]


class _NativeSpans(ctypes.Structure):
    """The layout of `struct e3_spans`."""

    _fields_ = (("each", ctypes.c_void_p), ("count", ctypes.c_int32))


class CellMap:
    """Holds the spans from which the backend keeps track of the position of each of `cells` KV cells.

    `max_shares` is the largest number of sequences in a pass.
    """

    def __init__(self, cells: int, max_shares: int) -> None:
        self._spans = (ctypes.c_int32 * (2 * min(cells, max_shares)))()
        self._native = _NativeSpans(ctypes.addressof(self._spans), 0)

    def for_pass(self, shares: Sequence[BatchSpan]) -> int:
        """Records each sequence's span in the next pass, and returns the address to run that pass with."""
        self._spans[: 2 * len(shares)] = list(chain.from_iterable(shares))
        self._native.count = len(shares)
        return ctypes.addressof(self._native)
