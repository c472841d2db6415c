"""This module tells the kernels how several sequences are laid out in one KV cache. See `src/shares.c`."""

import ctypes
from collections.abc import Sequence
from itertools import chain

# One sequence's part of a pass: its number of tokens there, and the number that it had in the KV cache
# before.
BatchSpan = tuple[int, int]


class _NativeCellMap(ctypes.Structure):
    """The layout of `struct e3_ledger`."""

    _fields_ = (
        ("places", ctypes.c_void_p),
        ("shares", ctypes.c_void_p),
        ("cells", ctypes.c_int32),
        ("count", ctypes.c_int32),
    )


class CellMap:
    """Holds, for each KV cell, the index that its token would have in a KV cache of its own.

    The backend fills it in during each pass. `max_shares` is the largest number of sequences in a pass.
    """

    def __init__(self, cells: int, max_shares: int) -> None:
        self._places = (ctypes.c_int32 * cells)()
        self._spans = (ctypes.c_int32 * (2 * max_shares))()
        self._native = _NativeCellMap(ctypes.addressof(self._places), ctypes.addressof(self._spans), cells, 0)

    def for_pass(self, shares: Sequence[BatchSpan]) -> int:
        """Records each sequence's span in the next pass, and returns the address to run that pass with."""
        self._spans[: 2 * len(shares)] = list(chain.from_iterable(shares))
        self._native.count = len(shares)
        return ctypes.addressof(self._native)
