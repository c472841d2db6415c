"""Keeps llama.cpp from asking an RPC worker for a graph that the worker has dropped.

A worker drops all its graphs when any of its buffers is freed. `remote.c` explains the workaround.
"""

import ctypes

from eagle3_gguf.kernels.backend import UnavailableError, open_backend_library
from eagle3_gguf.process.ggml_hooks import disable_graph_reuse, intercept_rpc_graphs

_library: ctypes.CDLL | None = None


def watch(device: int) -> None:
    """Installs the workaround. This must come before any other use of a worker's device."""
    global _library
    try:
        _library = _library or open_backend_library()
    except UnavailableError:
        disable_graph_reuse()  # Then every pass sends its graph.
    else:
        intercept_rpc_graphs(_library, device)


def forget() -> None:
    """Marks all graphs as dropped. Call it after freeing anything that may have been on a worker."""
    if _library:
        _library.e3_forget_graphs()
