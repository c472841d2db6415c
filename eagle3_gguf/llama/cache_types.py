"""Checks the number formats of a target's KV cache."""

from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as TensorType

from eagle3_convert.errors import Eagle3Error
from eagle3_gguf.config.limits import CACHE_TYPES, DEFAULT_CACHE_TYPE, is_quantised
from eagle3_gguf.ggml.bindings import call, new_context
from eagle3_gguf.llama.devices import Device
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.process.llama_log import logging_call

_ROW = 256  # Every type's block size divides this length.
_ROTATED_MULTIPLE = 64  # llama.cpp rotates a quantised cache's heads if their size is a multiple of this.
# These count the tensors of a Granite mixture's graph, apart from its weights and two for each expert in use.
_GRANITE_LAYER_TENSORS, _INPUT_AND_HEAD_TENSORS = 59, 20


def _can_store(device: Device, name: str) -> bool:
    context = new_context()
    shapes = ((CACHE_TYPES[name], _ROW), (TensorType.F32, _ROW), (TensorType.I64, 1))
    storing = call("set_rows", context, *(call("new_tensor_2d", context, *shape, 1) for shape in shapes))
    try:
        with logging_call():
            return bool(call("backend_dev_supports_op", device.pointer, storing))
    finally:
        call("free", context)


def _overflows_graph(model: LlamaModel) -> bool:
    """Returns whether quantising keys and values would give llama.cpp more tensors than it has room for.

    It allows eight for each tensor in the file, rounded up to about a power of two. Granite's mixtures have
    few tensors for their work, and rotating the heads of a quantised cache adds to the work.
    """
    header = model.header
    if header.architecture != "granitemoe" or model.head_size % _ROTATED_MULTIPLE:
        return False
    weights, per_layer = len(header.tensors), _GRANITE_LAYER_TENSORS + 2 * header.count("expert_used_count")
    room = 1 << (max(8 * weights, 1024) - 1).bit_length()
    return weights + model.layers * per_layer + _INPUT_AND_HEAD_TENSORS > room


def for_model(model: LlamaModel) -> tuple[int, int]:
    """Returns ggml's types for the keys and the values, and refuses those that would abort llama.cpp."""
    keys, values = model.placement.cache_types
    if is_quantised(keys):
        block, _ = GGML_QUANT_SIZES[TensorType(CACHE_TYPES[keys])]
        if model.head_size % block:
            raise Eagle3Error(
                f"-ctk {keys} packs {block} numbers at a time, and the heads of {model.header.name} have "
                f"{model.head_size}. Use -ctk f16."
            )
    if is_quantised(keys) and is_quantised(values) and _overflows_graph(model):
        raise Eagle3Error(
            f"With keys and values quantised, the graph of {model.header.name} is larger than the pinned "
            "llama.cpp can schedule. Use -ctv f16."
        )
    for flag, name in (("-ctk", keys), ("-ctv", values)):
        for device in model.devices:
            if name != DEFAULT_CACHE_TYPE and not _can_store(device, name):
                raise Eagle3Error(f"{device.name} cannot keep a cache in {name}. Use {flag} q8_0 or f16.")
    return CACHE_TYPES[keys], CACHE_TYPES[values]
