"""Rounds the keys and values of DeepSeek's DSpark drafters to FP8, as DeepSeek's own code does.

llama.cpp refuses an FP8 cache for block drafters, and its FP8 cache would also round the channels that RoPE
rotates. So its evaluation callback rounds each vector on the way into an ordinary cache.
"""

import ctypes

import numpy as np

from eagle3_convert.block.facts import BlockFacts
from eagle3_convert.readers.gguf_header import GgufHeader
from eagle3_gguf.ggml import bindings
from eagle3_gguf.llama.batch import Rows

# These start llama.cpp's names for a layer's KV vectors: at the target's positions, and at a block's rows.
_STORED = (b"kv_injected-", b"kv-")
_GROUP_SIZE = 64
_MIN_PEAK = 1e-4  # A group's scale is never smaller than that of this magnitude.
_E4M3_MAX, _E4M3_DIGITS, _E4M3_LEAST_POWER = 448, 4, -9

_Callback = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.c_bool, ctypes.c_void_p)


def round_to_fp8(rows: Rows) -> None:
    """Rounds to E4M3 in place. The scale of each group is the smallest power of two that fits it."""
    for start in range(0, rows.shape[1], _GROUP_SIZE):
        group = rows[:, start : start + _GROUP_SIZE]
        peaks = np.maximum(np.abs(group).max(axis=1, keepdims=True), _MIN_PEAK).astype(np.float64)
        fractions, powers = np.frexp(peaks / _E4M3_MAX)
        scale_powers = powers - (fractions == 0.5)
        # Neighbouring values of the format are 2 to this power apart.
        spacings = np.maximum(np.frexp(group)[1] - _E4M3_DIGITS, scale_powers + _E4M3_LEAST_POWER)
        group[:] = np.ldexp(np.rint(np.ldexp(group, -spacings)), spacings)


class Fp8RoundingHook:
    """An evaluation callback for `Context`. It must outlive the context that calls it."""

    address = None  # It needs no data of its own from llama.cpp.

    def __init__(self, header: GgufHeader) -> None:
        if not BlockFacts.read(header).is_deepseek:
            raise ValueError(f"{header.name} is not one of DeepSeek's drafters")
        self._head_size = header.count("attention.key_length")
        self._unrotated = self._head_size - header.count("rope.dimension_count", self._head_size)
        self.callback = _Callback(self._visit)

    def _visit(self, tensor: int, ask: bool, _: int | None) -> bool:
        """Tells llama.cpp which tensors to stop at, and rounds each of those once it has been computed."""
        if ask:
            return bool(bindings.call("get_name", tensor).startswith(_STORED))
        vectors = np.empty(bindings.call("nbytes", tensor) // 4, np.float32).reshape(-1, self._head_size)
        bindings.call("backend_tensor_get", tensor, vectors.ctypes.data, 0, vectors.nbytes)
        with np.errstate(all="ignore"):  # Broken weights must not harm the answer.
            round_to_fp8(vectors[:, : self._unrotated])
        bindings.call("backend_tensor_set", tensor, vectors.ctypes.data, 0, vectors.nbytes)
        return True
