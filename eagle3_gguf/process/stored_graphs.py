"""Keeps llama.cpp from asking an RPC worker for a graph that it has dropped. `remote.c` says how."""

import ctypes
import os

from eagle3_gguf.kernels.backend import UnavailableError, open_backend_library

_library: ctypes.CDLL | None = None


def watch(device: int) -> None:
    """Call it before any other use of a worker's device."""
    global _library
    try:
        _library = _library or open_backend_library()
    except UnavailableError:
        os.environ["LLAMA_GRAPH_REUSE_DISABLE"] = "1"  # then every pass sends its graph
    else:
        _library.e3_watch_worker(ctypes.c_void_p(device))


def forget() -> None:
    """Call it after freeing anything that may have been on a worker."""
    if _library:
        _library.e3_forget_graphs()
