"""Leaves a pass's logits on its device, and brings over only what is asked for.

llama.cpp would copy every row whole. Its own samplers can avoid that, but they need a graph for each row of
each lane, and leave no way back to the logits.
"""

import ctypes
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import c_int32, c_int64, c_size_t, c_void_p
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from eagle3_gguf.ggml.bindings import call
from eagle3_gguf.kernels.backend import UnavailableError, open_backend_library
from eagle3_gguf.llama.batch import Rows
from eagle3_gguf.llama.device_top_k import DeviceTensor, DeviceTopK
from eagle3_gguf.llama.devices import Device
from eagle3_gguf.process.ggml_hooks import intercept_output_copies

MAX_TOP_K = 64
_MAX_HELD = 16
EXACT_IN_A_FLOAT = 1 << 24  # A device sends token ids as floats, which are exact below this.

logger = logging.getLogger(__name__)


class _Copy(ctypes.Structure):
    """A copy from a device that llama.cpp asked for and that `outputs.c` held back."""

    _fields_ = (("backend", c_void_p), ("tensor", c_void_p), ("destination", c_void_p), ("bytes", c_size_t))


class _Holder(ctypes.Structure):
    _fields_ = (
        ("columns", c_int64), ("rows", c_int64), ("capacity", c_int32), ("count", c_int32),
        ("copies", _Copy * _MAX_HELD),
    )  # fmt: skip


class TopK(NamedTuple):
    """A row's likeliest tokens, in no order."""

    tokens: NDArray[np.int32]
    logits: Rows


class DeviceOutputs:
    """The outputs of one context's last pass. It must be made before the context, and closed first."""

    def __init__(self, library: Any, devices: Sequence[Device], vocabulary: int) -> None:
        intercept_output_copies(library, (device.pointer for device in devices))
        self._hold = library.e3_hold
        # Each copy from another machine is a round trip, so there the states travel with the top-k.
        self._holder = _Holder(vocabulary, 0, _MAX_HELD if any(each.is_remote for each in devices) else 1)
        self._vocabulary = vocabulary
        self._top_k_graphs: dict[int, DeviceTopK] = {}  # by backend
        # Each row holds its likeliest tokens, and then their logits unless there is just one token.
        self._top_k: Rows | None = None
        self._fetched: set[int] = set()

    @classmethod
    def of(cls, devices: Sequence[Device], vocabulary: int, width: int) -> "DeviceOutputs | None":
        """Returns None where llama.cpp must copy all the logits itself."""
        # `outputs.c` tells logits from hidden states only by their width.
        is_possible = MAX_TOP_K <= vocabulary < EXACT_IN_A_FLOAT and vocabulary != width
        if not (devices and is_possible) or os.environ.get("EAGLE3_GGUF_HOST_LOGITS"):
            return None
        try:
            return cls(open_backend_library(), devices, vocabulary)
        except UnavailableError as error:
            logger.debug("All logits are copied from the device: %s", error)
            return None

    def forget(self) -> None:
        self._holder.count, self._top_k = 0, None
        self._fetched.clear()

    @contextmanager
    def holding(self, rows: int) -> Iterator[None]:
        """Holds back the copies of a pass that gives `rows` rows of logits. Call `collect` after it."""
        self._holder.rows = rows
        try:
            self._hold(ctypes.byref(self._holder))
            yield
        finally:
            self._hold(None)

    def collect(self, listed: int) -> None:
        """Copies the hidden states that were held back, and the `listed` likeliest tokens of each row."""
        if not self._holder.count:
            return
        logits, *states = self._holder.copies[: self._holder.count]
        self._top_k, started = None, []
        for backend in dict.fromkeys(copy.backend for copy in (logits, *states)):
            copies = [copy for copy in states if copy.backend == backend]
            sources = [DeviceTensor.of(copy.tensor, copy.bytes // 4) for copy in copies]
            count = listed if backend == logits.backend else 0
            ranked = DeviceTensor.of(logits.tensor, self._vocabulary, self._holder.rows) if count else None
            if backend not in self._top_k_graphs:
                self._top_k_graphs[backend] = DeviceTopK(backend)
            if (floats := self._top_k_graphs[backend].start(sources, ranked, count)) is not None:
                started.append((backend, copies, floats))
                continue
            for copy in copies:
                call("backend_tensor_get_async", backend, copy.tensor, copy.destination, 0, copy.bytes)
            started.append((backend, [], np.empty(0, np.float32)))
        for backend, copies, floats in started:
            call("backend_synchronize", backend)
            for copy in copies:
                ctypes.memmove(copy.destination, floats.ctypes.data, copy.bytes)
                floats = floats[copy.bytes // 4 :]
            if len(floats):
                self._top_k = floats.reshape(self._holder.rows, -1)

    def fetch(self, row: int) -> None:
        """Copies a whole row of logits to where llama.cpp would have put it."""
        if self._holder.count and row not in self._fetched:
            logits, size = self._holder.copies[0], 4 * self._vocabulary
            call("backend_tensor_get", logits.tensor, logits.destination + row * size, row * size, size)
            self._fetched.add(row)

    def top_k(self, row: int, least: int) -> TopK | None:
        """Returns a row's top-k, or None if it has fewer than `least` tokens or its logits are broken."""
        if self._top_k is None or (count := self._top_k.shape[1] // 2) < least:
            return None
        tokens, logits = self._top_k[row, :count], self._top_k[row, count:]
        if not (np.isfinite(logits.max()) and 0 <= tokens.min() <= tokens.max() < self._vocabulary):
            return None
        return TopK(tokens.astype(np.int32), logits)

    def best(self, row: int) -> int | None:
        """Returns a row's likeliest token, or None if the device has not ranked the row."""
        if self._top_k is not None and self._top_k.shape[1] == 1:
            return int(token) if 0 <= (token := self._top_k.item(row)) < self._vocabulary else None
        top = self.top_k(row, 1)
        return int(top.tokens[top.logits == top.logits.max()].min()) if top else None

    def agrees_with(self, logits: Rows) -> bool:
        """Returns whether the device ranked the first row as its full `logits` say."""
        if (top := self.top_k(0, 1)) is not None:
            highest = np.sort(logits)[-len(top.tokens) :]
            is_true = np.array_equal(logits[top.tokens], top.logits)
            return is_true and np.array_equal(np.sort(top.logits), highest)
        return (best := self.best(0)) is None or bool(logits[best] == logits.max())

    def close(self) -> None:
        self.forget()
        while self._top_k_graphs:
            self._top_k_graphs.popitem()[1].close()
