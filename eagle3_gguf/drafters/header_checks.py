"""The header checks that several kinds of drafter have in common."""

import math
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType as TensorType

from eagle3_convert.drafters.draft_vocabulary import check_draft_ids
from eagle3_convert.readers.gguf_header import GgufHeader
from eagle3_convert.targets.facts import TargetFacts, header_tokens
from eagle3_gguf.llama.preflight import require

_NOT_WEIGHT_TYPES = (TensorType.I8, TensorType.I16, TensorType.I32, TensorType.I64, TensorType.F64)
_ONE_ROW = "conf_proj.weight"  # llama.cpp's quantiser writes this matrix as a vector.
# llama.cpp reads these keys for every architecture, but the drafters' graphs can't honour them.
_NOT_FOR_DRAFTERS = ("nextn_predict_layers", "embedding_length_out", "pooling_type")
_FOR_EXPERTS = ("expert_count", "expert_used_count", "expert_group_count")


def check_drafter_tensors(
    header: GgufHeader, path: Path, *, has_experts: bool = False, is_latent: bool = False
) -> None:
    """Refuses keys, tensor types and a `d2t` map that the drafters' graphs cannot run.

    With latent attention (MLA), a value is only a part of its key.
    """
    for key in _NOT_FOR_DRAFTERS + (() if has_experts else _FOR_EXPERTS):
        require(not header.get(name := f"{header.architecture}.{key}"), header, f"it sets {name}")
    _check_heads(header, is_latent)
    check_tensor_types(header)
    _check_head_and_map(header, path)


def check_tensor_types(header: GgufHeader) -> None:
    """Refuses a vector that is not F32, and a matrix of a type that cannot be multiplied."""
    for name, tensor in header.tensors.items():
        if name != "d2t":
            typed = (
                tensor.type == TensorType.F32
                if len(tensor.shape) == 1 and name != _ONE_ROW
                else tensor.type not in _NOT_WEIGHT_TYPES
            )
            require(typed, header, f"its {name} has the wrong type")


def check_rope_size(header: GgufHeader, rotated: int, head_size: int) -> None:
    """Refuses a RoPE whose `rotated` channels are not whole pairs within a head."""
    fits = 0 < rotated <= head_size and rotated % 2 == head_size % 2 == 0
    require(fits, header, f"its RoPE covers {rotated} channels of a head of {head_size}")


def _check_heads(header: GgufHeader, is_latent: bool) -> None:
    heads = header.count("attention.head_count")
    require(heads > 0 and header.count("attention.head_count_kv", heads) > 0, header, "it has no heads")
    usual = header.count("embedding_length") // heads
    size = header.count("attention.key_length", usual)
    value_size = header.count("attention.value_length", usual)
    require(is_latent or size == value_size, header, "its key and value lengths differ")
    rotated = header.count("rope.dimension_count", size)
    check_rope_size(header, rotated, size)
    # The drafters' graphs give all layers one shape, whatever llama.cpp reads for their caches.
    for key, usual in (
        ("attention.key_length", size),
        ("attention.value_length", value_size),
        ("rope.dimension_count", rotated),
    ):
        require(header.count(f"{key}_swa", usual) == usual, header, f"its {key}_swa differs from its {key}")


def _check_head_and_map(header: GgufHeader, path: Path) -> None:
    vocabulary_size = len(header_tokens(header))
    head, d2t = header.tensors.get("output.weight"), header.tensors.get("d2t")
    if d2t is None:
        whole = head is None or head.shape[:1] == (vocabulary_size,)
        require(whole, header, "it has a reduced head (output.weight) but no d2t")
        return
    require(d2t.type == TensorType.I64, header, "its d2t is not I64")
    matched = head is not None and d2t.shape == head.shape[:1] and 0 < math.prod(d2t.shape) <= vocabulary_size
    require(matched, header, "its d2t does not have one entry for each row of its own head (output.weight)")
    require(header.get("split.count", 1) <= 1, header, "a drafter with d2t must be one file, not split")
    check_draft_ids(np.fromfile(path, "<i8", d2t.shape[0], offset=d2t.offset), vocabulary_size, header.name)


def check_borrowing(target: GgufHeader, drafter: GgufHeader) -> None:
    """Refuses a target whose embedding or head does not fit, if the drafter lacks its own."""
    facts = TargetFacts.from_header(target)
    embedding = target.tensors.get("token_embd.weight")
    lendable = {
        "token_embd.weight": embedding,
        "output.weight": target.tensors.get("output.weight", embedding),
    }
    shape = (len(facts.tokens), drafter.count("embedding_length"))
    for key, tensor in lendable.items():
        if key not in drafter.tensors and (tensor is None or tensor.shape != shape):
            raise facts.mismatch(
                drafter.name, f"it borrows {key}, and the target has none of shape {list(shape)}"
            )
