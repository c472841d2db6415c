"""The native arrays behind a `llama_batch`, which are allocated once and refilled for each pass."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

from eagle3_gguf.llama.batch import Batch, Rows
from eagle3_gguf.process.library import lib

_AXES = 4  # With mRoPE, an embedding has a position on each of these axes. Other models read only the first.


def _array(kind: Any, size: int) -> Any:
    return (kind * size)()


class RowMemory:
    """A reusable `llama_batch` of embeddings alone, which must never reach `llama_batch_free`.

    llama.cpp numbers the positions itself.
    """

    def __init__(self, capacity: int, width: int) -> None:
        self._rows = np.zeros((capacity, width), np.float32)
        self.native = lib.llama_batch()
        if width:
            self.native.embd = self._rows.ctypes.data_as(ctypes.POINTER(ctypes.c_float))

    def fill(self, rows: Rows) -> Any:
        self._rows[: len(rows), : rows.shape[1]] = rows  # Any further columns stay zero.
        self.native.n_tokens = len(rows)
        return self.native


class FeatureMemory:
    """A reusable `llama_batch` of embeddings with a lane and a position each, and no outputs."""

    def __init__(self, capacity: int, width: int) -> None:
        self._rows = RowMemory(capacity, width)
        native = self._rows.native
        native.pos = self._positions = _array(ctypes.c_int32, _AXES * capacity)
        native.n_seq_id = self._lane_counts = (ctypes.c_int32 * capacity)(*[1] * capacity)
        native.logits = self._outputs = _array(ctypes.c_int8, capacity)
        self._lanes = [_array(ctypes.c_int32, 1) for _ in range(capacity)]
        native.seq_id = (ctypes.POINTER(ctypes.c_int32) * capacity)(*self._lanes)

    def fill(self, rows: Rows, lanes: Sequence[int], positions: Sequence[int]) -> Any:
        self._positions[: _AXES * len(rows)] = [*positions] * (_AXES - 1) + [0] * len(rows)
        for memory, lane in zip(self._lanes, lanes, strict=False):
            memory[0] = lane
        return self._rows.fill(rows)


class BatchMemory:
    """A reusable `llama_batch` of tokens. If `width` is not 0, each token has a hidden state."""

    def __init__(self, capacity: int, lanes: int, width: int = 0) -> None:
        self._states = RowMemory(capacity, width)
        self._native = native = self._states.native
        native.token = self._tokens = _array(ctypes.c_int32, capacity)
        native.pos = self._positions = _array(ctypes.c_int32, capacity)
        native.n_seq_id = self._lane_counts = _array(ctypes.c_int32, capacity)
        native.logits = self._outputs = _array(ctypes.c_int8, capacity)
        self._lanes = [_array(ctypes.c_int32, lanes) for _ in range(capacity)]
        native.seq_id = (ctypes.POINTER(ctypes.c_int32) * capacity)(*self._lanes)

    def fill(self, batch: Batch, states: Rows | None) -> Any:
        size = self._native.n_tokens = len(batch.tokens)
        self._tokens[:size] = batch.tokens
        self._positions[:size] = batch.positions
        self._outputs[:size] = batch.outputs
        for row, lanes in enumerate(batch.lanes):
            count = self._lane_counts[row] = len(lanes)
            self._lanes[row][:count] = lanes
        return self._native if states is None else self._states.fill(states)
