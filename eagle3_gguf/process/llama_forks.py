"""Prepares llama.cpp's threads for a fork, or refuses the child where that cannot be done.

GCC's OpenMP keeps its threads between passes, and a child would wait for them forever. So they are ended
before each fork, and both processes start new ones when they next need them.
"""

import ctypes
import os
from functools import partial

from eagle3_gguf.process.forks import refuse_children
from eagle3_gguf.process.library import DISCRETE_GPU, INTEGRATED_GPU, ggml_address, lib

_OMP_PAUSE_SOFT = 1

# The search starts at libllama, to find the runtime that it uses. GCC's has this function since version 9.
_end_threads = getattr(lib.llama_cpp._lib, "omp_pause_resource_all", None)
CAN_END_THREADS = _end_threads is not None


def note_engine(threads: int, *, has_workers: bool) -> None:
    """Refuses later children if an engine with these settings leaves them unable to run."""
    if has_workers:
        refuse_children("after its parent had connected to an RPC worker")
    elif threads > 1 and not CAN_END_THREADS:
        refuse_children("after its parent had started threads that this build of llama.cpp cannot end")


def _has_gpu() -> bool:
    first_of_type = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(ggml_address("backend_dev_by_type") or 0)
    return any(map(first_of_type, (DISCRETE_GPU, INTEGRATED_GPU)))


if hasattr(os, "register_at_fork"):
    if _end_threads is not None:
        os.register_at_fork(before=partial(_end_threads, _OMP_PAUSE_SOFT))
    if _has_gpu():  # Loading llama.cpp has already started the driver.
        refuse_children("after its parent had started a GPU's driver")
