"""The number formats of a target's cache."""

from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as TensorType

from eagle3_convert.errors import Eagle3Error
from eagle3_gguf.llama.model import Model
from eagle3_gguf.settings import CACHE_TYPES, is_quantised


def for_model(model: Model) -> tuple[int, int]:
    """ggml's types for its keys and values. Without flash attention, llama.cpp would check less and abort."""
    keys, values = model.placement.cache_types
    if is_quantised(keys):
        block, _ = GGML_QUANT_SIZES[TensorType(CACHE_TYPES[keys])]
        if model.head_size % block:
            raise Eagle3Error(
                f"-ctk {keys} packs {block} numbers at a time, and the heads of {model.header.name} have "
                f"{model.head_size}. Use -ctk f16."
            )
    return CACHE_TYPES[keys], CACHE_TYPES[values]
