"""Captures hidden states with llama.cpp's evaluation callback, where a model's graph does not offer them."""

import ctypes
from collections.abc import Sequence

import numpy as np

from eagle3_convert.errors import Eagle3Error
from eagle3_gguf.ggml import bindings
from eagle3_gguf.kernels.backend import UnavailableError, open_backend_library
from eagle3_gguf.llama.batch import Rows


class _Native(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("read_tensor", "layers", "filled", "rows")),
        *((name, ctypes.c_int32) for name in ("count", "capacity", "width")),
    )


class HiddenStateHook:
    """Copies the output of the layer before each tap. It must outlive the context that calls it."""

    def __init__(self, taps: Sequence[int], capacity: int, width: int) -> None:
        try:
            self.callback = open_backend_library().e3_catch
        except UnavailableError as error:
            raise Eagle3Error(
                f"Reading this target's hidden states needs compiled kernels, but {error}."
            ) from error
        self._indices = {tap: index for index, tap in enumerate(sorted(set(taps)))}
        self._layers = np.array(list(self._indices), np.int32) - 1
        self._filled = np.zeros_like(self._layers)
        self._rows = np.zeros((len(self._layers), capacity, width), np.float32)
        arrays = (each.ctypes.data for each in (self._layers, self._filled, self._rows))
        self._native = _Native(bindings.address("backend_tensor_get"), *arrays, *self._rows.shape)
        self.address = ctypes.addressof(self._native)

    def __contains__(self, tap: int) -> bool:
        return tap in self._indices

    def start_pass(self) -> None:
        self._filled.fill(0)

    def has_captured(self, tokens: int) -> bool:
        """Returns whether the last pass gave every tap a row for each of its tokens."""
        return bool((self._filled == tokens).all())

    def rows(self, tap: int, tokens: int) -> Rows:
        return self._rows[self._indices[tap], :tokens]
