"""Refuses an assistant's file that would abort llama.cpp."""

from pathlib import Path

from eagle3_convert.assistant.facts import layer_caches, per_layer
from eagle3_convert.readers.gguf_header import GgufHeader
from eagle3_gguf.drafters.header_checks import check_rope_size, check_tensor_types
from eagle3_gguf.llama.preflight import require

# llama.cpp reads these keys for every architecture, but the assistant's graph can't honour them.
_NOT_FOR_ASSISTANTS = (
    "pooling_type", "expert_count", "expert_used_count", "expert_group_count", "classifier_free_guidance",
    "classifier.activation",
)  # fmt: skip


def check_assistant_file(header: GgufHeader, _: Path) -> None:
    prefix = f"{header.architecture}."
    for key in _NOT_FOR_ASSISTANTS:
        require(not header.get(prefix + key), header, f"it sets {prefix}{key}")
    require(header.get(f"{prefix}attention.causal", True) is True, header, "its attention is not causal")
    is_whole = header.count("nextn_predict_layers") == header.count("block_count")
    require(is_whole, header, "its nextn_predict_layers differs from its block_count")
    for key in ("embedding_length", "embedding_length_out", "attention.sliding_window"):
        require(header.count(key) > 0, header, f"its {key} is 0")
    require(min(per_layer(header, "feed_forward_length")) > 0, header, "its feed_forward_length is 0")
    caches = layer_caches(header)
    has_both = len({each.is_sliding for each in caches}) == 2
    require(has_both, header, "it needs both sliding-window and full layers")
    for heads, cache in zip(per_layer(header, "attention.head_count"), caches, strict=True):
        divides = 0 < cache.heads <= heads and heads % cache.heads == 0
        require(divides, header, f"its {heads} heads don't divide by {cache.heads} KV heads")
        end, size = "_swa" if cache.is_sliding else "", cache.head_size
        is_square = header.count(f"attention.value_length{end}") == size
        require(is_square, header, "its key and value lengths differ")
        usual = header.count("rope.dimension_count", header.count("attention.key_length"))
        check_rope_size(header, header.count(f"rope.dimension_count{end}", usual), size)
    check_tensor_types(header)
