"""Leaves a pass's logits on its device, and brings over only what is asked for.

llama.cpp would copy every row whole. Its own samplers can avoid that, but they need a graph for each row of
each lane, and leave no way back to the logits.
"""

import ctypes
import logging
import os
import threading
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

MAX_TOP_K = 64
_MAX_HELD = 16
_EXACT_IN_A_FLOAT = 1 << 24  # token ids travel as floats

_lock = threading.Lock()
logger = logging.getLogger(__name__)


class _Copy(ctypes.Structure):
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
    """Of one context's last pass. Make it before the context, and close it first."""

    def __init__(self, library: Any, devices: Sequence[Device], vocabulary: int) -> None:
        with _lock:
            for device in devices:
                library.e3_watch(c_void_p(device.pointer))
        self._hold = library.e3_hold
        # Each copy from another machine is a round trip, so there the states travel with the shortlist.
        self._holder = _Holder(vocabulary, 0, _MAX_HELD if any(each.is_remote for each in devices) else 1)
        self._vocabulary = vocabulary
        self._digests: dict[int, DeviceTopK] = {}  # by backend
        self._listed: Rows | None = None  # a row's tokens, and then their logits unless it has just one
        self._fetched: set[int] = set()

    @classmethod
    def of(cls, devices: Sequence[Device], vocabulary: int, width: int) -> "DeviceOutputs | None":
        """None where llama.cpp's own copies must do. Logits are told from states by their width."""
        is_possible = MAX_TOP_K <= vocabulary < _EXACT_IN_A_FLOAT and vocabulary != width
        if not (devices and is_possible) or os.environ.get("EAGLE3_GGUF_HOST_LOGITS"):
            return None
        try:
            return cls(open_backend_library(), devices, vocabulary)
        except UnavailableError as error:
            logger.debug("All logits are copied from the device: %s", error)
            return None

    def forget(self) -> None:
        self._holder.count, self._listed = 0, None
        self._fetched.clear()

    @contextmanager
    def holding(self, rows: int) -> Iterator[None]:
        """Wrap a pass that gives so many rows of logits, and then call `collect`."""
        self._holder.rows = rows
        try:
            self._hold(ctypes.byref(self._holder))
            yield
        finally:
            self._hold(None)

    def collect(self, listed: int) -> None:
        """Bring over the states that were held, and so many of each row's likeliest tokens."""
        if not self._holder.count:
            return
        logits, *states = self._holder.copies[: self._holder.count]
        self._listed, started = None, []
        for backend in dict.fromkeys(copy.backend for copy in (logits, *states)):
            copies = [copy for copy in states if copy.backend == backend]
            sources = [DeviceTensor.of(copy.tensor, copy.bytes // 4) for copy in copies]
            count = listed if backend == logits.backend else 0
            ranked = DeviceTensor.of(logits.tensor, self._vocabulary, self._holder.rows) if count else None
            if backend not in self._digests:
                self._digests[backend] = DeviceTopK(backend)
            if (floats := self._digests[backend].start(sources, ranked, count)) is not None:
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
                self._listed = floats.reshape(self._holder.rows, -1)

    def fetch(self, row: int) -> None:
        """Put a whole row where llama.cpp would have."""
        if self._holder.count and row not in self._fetched:
            logits, size = self._holder.copies[0], 4 * self._vocabulary
            call("backend_tensor_get", logits.tensor, logits.destination + row * size, row * size, size)
            self._fetched.add(row)

    def shortlist(self, row: int, least: int) -> TopK | None:
        """None if fewer came over, or if broken weights left nothing to rank."""
        if self._listed is None or (count := self._listed.shape[1] // 2) < least:
            return None
        tokens, logits = self._listed[row, :count], self._listed[row, count:]
        if not (np.isfinite(logits.max()) and 0 <= tokens.min() <= tokens.max() < self._vocabulary):
            return None
        return TopK(tokens.astype(np.int32), logits)

    def best(self, row: int) -> int | None:
        if self._listed is not None and self._listed.shape[1] == 1:
            return int(token) if 0 <= (token := self._listed.item(row)) < self._vocabulary else None
        listed = self.shortlist(row, 1)
        return int(listed.tokens[listed.logits == listed.logits.max()].min()) if listed else None

    def agrees_with(self, logits: Rows) -> bool:
        """Whether what came over for the first row is true of all its `logits`."""
        if (listed := self.shortlist(0, 1)) is not None:
            highest = np.sort(logits)[-len(listed.tokens) :]
            is_true = np.array_equal(logits[listed.tokens], listed.logits)
            return is_true and np.array_equal(np.sort(listed.logits), highest)
        return (best := self.best(0)) is None or bool(logits[best] == logits.max())

    def close(self) -> None:
        self.forget()
        while self._digests:
            self._digests.popitem()[1].close()
