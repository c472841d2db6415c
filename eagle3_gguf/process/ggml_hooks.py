"""Makes every change to ggml's registry, callbacks and function tables. None of them can be undone.

`helpers` is our compiled library, where `device.c`, `outputs.c` and `remote.c` hold the new functions.
"""

import ctypes
import os
import threading
from collections.abc import Iterable
from ctypes import c_void_p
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


def set_abort_callback(callback: Any) -> None:
    """Replaces ggml's abort callback with a C function, which must then live as long as the process."""
    _call_with_pointer("set_abort_callback", callback)
