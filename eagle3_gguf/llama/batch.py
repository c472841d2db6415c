"""The input of one llama.cpp call."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from eagle3_gguf.llama.library import lib

Rows = NDArray[np.float32]


@dataclass
class Batch:
    """Each token belongs to one or more lanes, which llama.cpp calls sequence ids."""

    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    lanes: list[Sequence[int]] = field(default_factory=list)
    outputs: list[bool] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.tokens)

    def add(self, token: int, position: int, lanes: Sequence[int], *, output: bool) -> None:
        self.tokens.append(token)
        self.positions.append(position)
        self.lanes.append(lanes)
        self.outputs.append(output)

    def extend(self, tokens: Sequence[int], start: int, lanes: Sequence[int], *, output: bool) -> None:
        for position, token in enumerate(tokens, start):
            self.add(token, position, lanes, output=output)


def _pointer(array: NDArray[Any], kind: Any) -> Any:
    return array.ctypes.data_as(ctypes.POINTER(kind))


def embeddings_only(rows: Rows) -> Any:
    """A `llama_batch` over `rows`, which the caller keeps alive. llama.cpp numbers the positions itself."""
    return lib.llama_batch(n_tokens=len(rows), embd=_pointer(rows, ctypes.c_float))


class BatchMemory:
    """A reusable `llama_batch` over NumPy's memory, which must never reach `llama_batch_free`."""

    def __init__(self, capacity: int, lanes: int) -> None:
        self._tokens, self._positions, self._lane_counts = np.zeros((3, capacity), np.int32)
        self._outputs = np.zeros(capacity, np.int8)
        self._lanes = np.zeros((capacity, lanes), np.int32)
        self._lane_rows = self._lanes.ctypes.data + self._lanes.strides[0] * np.arange(
            capacity, dtype=np.uintp
        )
        self._native = lib.llama_batch(
            token=_pointer(self._tokens, ctypes.c_int32),
            pos=_pointer(self._positions, ctypes.c_int32),
            n_seq_id=_pointer(self._lane_counts, ctypes.c_int32),
            seq_id=_pointer(self._lane_rows, ctypes.POINTER(ctypes.c_int32)),
            logits=_pointer(self._outputs, ctypes.c_int8),
        )

    def fill(self, batch: Batch, states: Rows | None) -> Any:
        """The caller keeps `states` alive while it uses the result."""
        size = len(batch)
        self._tokens[:size] = batch.tokens
        self._positions[:size] = batch.positions
        self._outputs[:size] = batch.outputs
        for row, lanes in enumerate(batch.lanes):
            self._lane_counts[row] = len(lanes)
            self._lanes[row, : len(lanes)] = lanes
        self._native.n_tokens = size
        self._native.embd = None if states is None else _pointer(states, ctypes.c_float)
        return self._native
