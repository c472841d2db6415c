"""The traits that give a family of targets other tensors than Llama's."""

from functools import partial
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as TensorType
from numpy.typing import NDArray

from eagle3_convert.readers.manifest import TensorEntry
from eagle3_convert.readers.weights import Weight
from eagle3_convert.targets.plan import TargetPlan, layer_prefix, trait
from eagle3_convert.writers import metadata

MAX_EXPERTS = 1024  # llama.cpp aborts on a model with more.

_GATE_AND_UP = "gate_up"  # This part of a GGUF name marks a tensor that is split as it is written.
_VISION_MODULES = ("vision_tower.", "multi_modal_projector.")


@trait()
def head_norms(plan: TargetPlan) -> None:
    """Adds the norms of each head's queries and keys."""
    for block, entries in enumerate(plan.layers):
        entries += plan.layer.head_norms(layer_prefix(block), block)


@trait("attention_bias", "qkv_bias")
def qkv_biases(plan: TargetPlan) -> None:
    """Adds Qwen2's biases, which it has whatever its config says."""
    layer = plan.layer
    for part, heads in (("q", layer.heads), ("k", layer.kv_heads), ("v", layer.kv_heads)):
        plan.add_to_layers(f"self_attn.{part}_proj.bias", f"attn_{part}.bias", (heads * layer.head_size,))


@trait()
def fused_matrices(plan: TargetPlan) -> None:
    """Expects q, k and v in one matrix, and gate and up in another. llama.cpp runs them as they are."""
    layer = plan.layer
    plan.remove_from_layers("attn_q", "attn_k", "attn_v", "ffn_gate", "ffn_up")
    rows = (layer.heads + 2 * layer.kv_heads) * layer.head_size
    plan.add_to_layers("self_attn.qkv_proj.weight", "attn_qkv.weight", (rows, layer.width))
    plan.add_to_layers("mlp.gate_up_proj.weight", "ffn_up.weight", (2 * layer.mlp_width, layer.width))


@trait()
def gemma_norms(plan: TargetPlan) -> None:
    """Adds the norms after attention and after the MLP, and adds 1 to the gains of every norm."""
    plan.remove_from_layers("ffn_norm")
    for source, name in (
        ("post_attention_layernorm", "post_attention_norm"),
        ("pre_feedforward_layernorm", "ffn_norm"),
        ("post_feedforward_layernorm", "post_ffw_norm"),
    ):
        plan.add_to_layers(f"{source}.weight", f"{name}.weight", (plan.layer.width,))
    plan.rewrites.append(_add_one_to_a_norm)


def _add_one_to_a_norm(entry: TensorEntry, weight: Weight) -> list[tuple[TensorEntry, Weight]]:
    if not entry.name.endswith("norm.weight"):
        return [(entry, weight)]
    return [(entry, Weight(weight.shape, weight.type, lambda start, stop: weight.read_rows(start, stop) + 1))]


@trait()
def text_part(plan: TargetPlan) -> None:
    """Takes the language model from a multimodal checkpoint, in the old or the new layout of transformers."""

    def rename(name: str) -> str | None:
        is_vision = name.removeprefix("model.").startswith(_VISION_MODULES)
        return None if is_vision else name.replace("language_model.", "")

    plan.rename = rename


@trait("num_local_experts")
def granite_experts(plan: TargetPlan) -> None:
    """Replaces the MLP with a router, its experts, and a shared expert if there is one."""
    config, width, mlp_width = plan.config, plan.layer.width, plan.layer.mlp_width
    experts, used = config.count("num_local_experts", 8), config.count("num_experts_per_tok", 2)
    if experts > MAX_EXPERTS:
        raise config.invalid("num_local_experts", f"at most {MAX_EXPERTS}")
    if used > experts:
        raise config.invalid("num_experts_per_tok", f"at most num_local_experts ({experts})")
    plan.settings |= {"expert_count": metadata.count(experts), "expert_used_count": metadata.count(used)}
    plan.remove_from_layers("ffn_gate", "ffn_up", "ffn_down")
    router = "block_sparse_moe.router.layer.weight"
    plan.add_to_layers(router, "ffn_gate_inp.weight", (experts, width), TensorType.F32)

    def add_mlp(module: str, suffix: str, inner_width: int, *stack: int) -> None:
        both = f"ffn_{_GATE_AND_UP}_{suffix}.weight"
        plan.add_to_layers(f"{module}.input_linear.weight", both, (*stack, 2 * inner_width, width))
        down = f"ffn_down_{suffix}.weight"
        plan.add_to_layers(f"{module}.output_linear.weight", down, (*stack, width, inner_width))

    add_mlp("block_sparse_moe", "exps", mlp_width, experts)
    if config.get("shared_intermediate_size"):
        shared_width = config.count("shared_intermediate_size")
        plan.settings["expert_shared_feed_forward_length"] = metadata.count(shared_width)
        add_mlp("shared_mlp", "shexp", shared_width)
    plan.rewrites.append(_split_gate_and_up)


def _split_gate_and_up(entry: TensorEntry, weight: Weight) -> list[tuple[TensorEntry, Weight]]:
    """Splits a matrix, or each of a stack of matrices, into its first rows and its last."""
    if _GATE_AND_UP not in entry.name:
        return [(entry, weight)]
    *stack, rows, width = entry.shape
    shape = (*stack, half := rows // 2, width)

    def read_half(first: int, start: int, stop: int) -> NDArray[Any]:
        if stack:
            return np.ascontiguousarray(weight.read_rows(start, stop)[:, first : first + half])
        return weight.read_rows(first + start, first + stop)

    return [
        (
            TensorEntry(f"{entry.source} ({part})", entry.name.replace(_GATE_AND_UP, part), shape),
            Weight(shape, weight.type, partial(read_half, first)),
        )
        for part, first in (("gate", 0), ("up", half))
    ]
