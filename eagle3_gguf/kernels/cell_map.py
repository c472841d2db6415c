"""Tells the kernels how several sequences share one cache. `src/shares.c` says why."""

import ctypes
from collections.abc import Sequence
from itertools import chain

# A sequence's part of a pass: how many tokens it has there, and how many it had in the cache before.
BatchSpan = tuple[int, int]


class _Native(ctypes.Structure):
    _fields_ = (
        ("places", ctypes.c_void_p),
        ("shares", ctypes.c_void_p),
        ("cells", ctypes.c_int32),
        ("count", ctypes.c_int32),
    )


class CellMap:
    def __init__(self, cells: int, max_shares: int) -> None:
        self._places = (ctypes.c_int32 * cells)()
        self._shares = (ctypes.c_int32 * (2 * max_shares))()
        self._native = _Native(ctypes.addressof(self._places), ctypes.addressof(self._shares), cells, 0)

    def for_pass(self, shares: Sequence[BatchSpan]) -> int:
        """The address to run the pass with."""
        self._shares[: 2 * len(shares)] = list(chain.from_iterable(shares))
        self._native.count = len(shares)
        return ctypes.addressof(self._native)
