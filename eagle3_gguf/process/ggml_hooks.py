"""Makes every change to ggml's registry, callbacks and function tables. None of them can be undone.

`helpers` is our compiled library, where `device.c`, `outputs.c` and `remote.c` hold the new functions.
"""

import ctypes
import os
import threading
from collections.abc import Callable, Iterable
from ctypes import c_char_p, c_void_p
from typing import Any

from eagle3_gguf.process.library import ggml_address

_lock = threading.Lock()


def _call_with_pointer(name: str, pointer: Any) -> None:
    ctypes.CFUNCTYPE(None, c_void_p)(ggml_address(name) or 0)(pointer)


def register_backend(registry: int) -> None:
    """Adds a backend to those that ggml offers to every later model."""
    _call_with_pointer("backend_register", registry)


def precede_blas(helpers: ctypes.CDLL, device: int) -> None:
    """Makes the BLAS device decline all work while our kernels are selected."""
    helpers.e3_precede(c_void_p(device))


def intercept_output_copies(helpers: ctypes.CDLL, devices: Iterable[int]) -> None:
    """Lets `DeviceOutputs` hold back the copies of logits from backends that these devices open later."""
    with _lock:
        for device in devices:
            helpers.e3_watch(c_void_p(device))


def intercept_rpc_graphs(helpers: ctypes.CDLL, device: int) -> None:
    """Makes an RPC device send its graphs again whenever the worker may have dropped them."""
    helpers.e3_watch_worker(c_void_p(device))


def disable_graph_reuse() -> None:
    """Makes every later context build its graph anew for each pass."""
    os.environ["LLAMA_GRAPH_REUSE_DISABLE"] = "1"


class RpcAbortHandler:
    """Turns the abort of llama.cpp's RPC client into the message from `explain`, and exit status 1."""

    def __init__(self, explain: Callable[[], str]) -> None:
        self._explain = explain
        self._callback = ctypes.CFUNCTYPE(None, c_char_p)(self._on_abort)

    def install(self) -> None:
        """Replaces ggml's abort callback. The handler must then live as long as the process."""
        _call_with_pointer("set_abort_callback", self._callback)

    def _on_abort(self, message: bytes) -> None:
        if b"Remote RPC server" not in message:
            os.write(2, message + b"\n")
            return
        try:
            os.write(2, self._explain().encode())
        finally:
            os._exit(1)  # The thread that waits for the worker can never be woken.
