"""Makes NumPy views of llama.cpp's output buffers. A view is valid only until the next pass."""

import ctypes
import math
from functools import lru_cache
from typing import Any

import numpy as np

from eagle3_gguf.llama.batch import Rows
from eagle3_gguf.process.library import lib


def returning_address(function: Any) -> Any:
    """Returns a binding of `function` that gives a plain address, which is cheaper than a typed pointer."""
    return ctypes.cast(function, ctypes.CFUNCTYPE(ctypes.c_void_p, *function.argtypes))


logits_at = returning_address(lib.llama_get_logits_ith)
layer_input_at = returning_address(lib.llama_get_embeddings_layer_inp)
states_at = returning_address(lib.llama_get_embeddings_nextn)


@lru_cache(maxsize=1024)  # The same few views recur, and making one costs more than using it.
def floats_at(address: int | None, *shape: int) -> Rows:
    if not address:
        raise ValueError("llama.cpp has no such output")
    floats: Any = (ctypes.c_float * math.prod(shape)).from_address(address)
    return np.frombuffer(floats, np.float32).reshape(shape)
