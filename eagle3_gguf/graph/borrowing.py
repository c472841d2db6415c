"""Gives a drafter its embedding and its head, which are the target's unless it has its own."""

import ctypes
import sys
from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np
from gguf import GGMLQuantizationType as TensorType

from eagle3_convert.readers.gguf_rows import EMBEDDING, HEAD, GgufRows
from eagle3_gguf.ggml.bindings import call
from eagle3_gguf.graph.model import GraphModel, load_weights
from eagle3_gguf.llama.batch import Rows
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.process.library import lib

_HEAD_SCALE = "output.scale"
_WORD = ctypes.sizeof(ctypes.c_void_p)
_TO_FLOAT_FIELD = 40  # the offset of `to_float` in `ggml_type_traits`
# llama.cpp lists a model's tensors only through a C++ function, as a vector of (string, tensor) pairs. For
# each system, this gives the function's symbol and the words in a pair, which its standard library decides.
_TENSOR_LISTS = {
    "linux": ("_Z29llama_internal_get_tensor_mapB5cxx11PK11llama_model", 5),
    "darwin": ("_Z29llama_internal_get_tensor_mapPK11llama_model", 4),
}


class Embedding:
    """Looks tokens up on the host, in a mapped file, so that only the rows in use take memory."""

    def __init__(self, model: GraphModel, target: LlamaModel, stack: ExitStack) -> None:
        file = model.file if EMBEDDING in model.header.tensors else GgufRows(target.path, target.header)
        tensor = file.tensor(EMBEDDING)
        self._table, self._width = (
            np.asarray(file.raw(EMBEDDING)).reshape(tensor.shape[0], -1),
            tensor.shape[1],
        )
        stack.callback(delattr, self, "_table")  # This unmaps the file.
        self._to_float = None
        if tensor.type != TensorType.F32:
            field = ctypes.c_size_t.from_address(call("get_type_traits", tensor.type) + _TO_FLOAT_FIELD)
            self._to_float = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)(
                field.value
            )

    def __call__(self, tokens: Sequence[int]) -> Rows:
        stored = self._table.take(tokens, axis=0)
        if self._to_float is None:
            return stored.view(np.float32)
        rows = np.empty((len(tokens), self._width), np.float32)
        self._to_float(stored.ctypes.data, rows.ctypes.data, rows.size)
        return rows


def find_head(model: GraphModel, target: LlamaModel, stack: ExitStack) -> tuple[int, int]:
    """Returns the head that the drafter uses, and the memory that this call has taken for it.

    The target's is used where it lies. Only if the drafter's hardware cannot read it there is a copy loaded.
    """
    if HEAD in model.weights:
        return model.weights[HEAD], 0
    file = GgufRows(target.path, target.header)
    # A tied head can be listed twice: on the host as the embedding, and wherever the head was put.
    if usable := list(filter(model.hardware.can_read, _tensors_named(target, file.head))):
        return usable[-1], 0
    copy, size = load_weights(file, [file.head], model.hardware, stack)
    return copy[file.head], size


def head_scale(model: GraphModel, target: LlamaModel) -> float:
    """Returns the factor that a borrowed head's products need, as those of an NVFP4 or FP8 head do."""
    if HEAD in model.weights or _HEAD_SCALE not in target.header.tensors:
        return 1.0
    return GgufRows(target.path, target.header).read(_HEAD_SCALE).item(0)


def _tensors_named(model: LlamaModel, name: str) -> list[int]:
    """Returns a loaded model's tensors of that name, or none if this build of llama.cpp hides them."""
    symbol, words = _TENSOR_LISTS.get(sys.platform, ("", 0))
    if not (symbol and hasattr(lib.llama_cpp._lib, symbol)):
        return []
    vector = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)((symbol, lib.llama_cpp._lib))(model.pointer)
    start, end = (ctypes.c_size_t * 2).from_address(vector)
    tensors = (ctypes.c_size_t * ((end - start) // _WORD)).from_address(start)[words - 1 :: words]
    return [tensor for tensor in tensors if call("get_name", tensor) == name.encode()]
