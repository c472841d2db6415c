"""Fits an EAGLE-3 checkpoint's tensors to the graphs, and refuses those that none can use."""

import re
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

from numpy.typing import NDArray

from eagle3_convert.drafters.tensors import require_fc
from eagle3_convert.errors import Eagle3Error
from eagle3_convert.readers.weights import Weight
from eagle3_convert.transformer.layer import LayerSettings

MAX_DRAFTER_LAYERS = 16

_MAX_PADDING = 128
# Each pattern matches the name of a tensor that reveals a feature which no graph here has.
_INEXPRESSIBLE = {
    r"^mask_hidden": "parallel drafting (P-EAGLE)",
    r"\.(kv_a_proj|kv_b_proj|q_a_proj)": "latent attention (MLA)",
    r"\.(experts|block_sparse_moe)\.": "a mixture of experts",
    r"\.self_attn\.(query|key)_layernorm\.": "q/k norms after RoPE",
    r"\.(pre|post)_feedforward_layernorm\.": "Gemma's norms around the MLP",
}


def refuse_inexpressible(weights: dict[str, Weight], prefix: str, name: str) -> None:
    """Refuses a drafter whose tensors show a variant that is not supported."""
    has_layer = any(key.startswith(prefix) for key in weights)
    # EAGLE-1 and EAGLE-2 drafters have neither norm, and their fc joins one tap with the embedding.
    if has_layer and not {f"{prefix}hidden_norm.weight", "norm.weight", "lm_head.weight"} & weights.keys():
        raise _earlier_eagle_error(name)
    if (queries := weights.get(f"{prefix}self_attn.q_proj.weight")) and (fc := weights.get("fc.weight")):
        is_narrow = (
            len(fc.shape) == 2 and queries.shape[1:] == fc.shape[:1] and fc.shape[1] == 2 * fc.shape[0]
        )
        if is_narrow:
            raise _earlier_eagle_error(name)
    for pattern, what in _INEXPRESSIBLE.items():
        if found := next((key for key in weights if re.search(pattern, key)), None):
            raise Eagle3Error(
                f"{name} has {what} ({found}), a variant that is not supported. Use a drafter with Llama's "
                "or Qwen3's layers."
            )
    require_fc(weights, prefix, name)


def layer_prefixes(weights: dict[str, Weight], first: str, name: str) -> tuple[str, ...]:
    """Returns the start of each layer's tensor names. A config's count of layers may be the target's."""
    prefixes = [first]
    while first.endswith(".0.") and any(
        key.startswith(following := f"{first[:-2]}{len(prefixes)}.") for key in weights
    ):
        prefixes.append(following)
        if len(prefixes) > MAX_DRAFTER_LAYERS:
            raise Eagle3Error(f"{name} has over {MAX_DRAFTER_LAYERS} layers. Use a drafter with no more.")
    return tuple(prefixes)


def _earlier_eagle_error(name: str) -> Eagle3Error:
    return Eagle3Error(f"{name} is an EAGLE-1 or EAGLE-2 drafter, by its tensors. Use an EAGLE-3 drafter.")


def _read_from(weight: Weight, first: int, start: int, stop: int) -> NDArray[Any]:
    return weight.read_rows(first + start, first + stop)


def unfused(weights: dict[str, Weight], prefix: str, layer: LayerSettings) -> dict[str, Weight]:
    """Splits the matrices that vLLM fuses: q, k and v in one, and gate and up in another."""
    keys = layer.kv_heads * layer.head_size
    stacks = {
        "self_attn.qkv_proj": {
            "self_attn.q_proj": layer.heads * layer.head_size,
            "self_attn.k_proj": keys,
            "self_attn.v_proj": keys,
        },
        "mlp.gate_up_proj": {"mlp.gate_proj": layer.mlp_width, "mlp.up_proj": layer.mlp_width},
    }
    weights = dict(weights)
    for (stack, parts), kind in product(stacks.items(), ("weight", "bias")):
        whole, first = weights.get(key := f"{prefix}{stack}.{kind}"), 0
        if whole and whole.shape[:1] == (sum(parts.values()),):
            del weights[key]
            for part, rows in parts.items():
                piece = Weight((rows, *whole.shape[1:]), whole.type, partial(_read_from, whole, first))
                weights[f"{prefix}{part}.{kind}"], first = piece, first + rows
    return weights


def without_padding(weights: dict[str, Weight], stated: int, tokens: int) -> tuple[dict[str, Weight], int]:
    """Drops the rows that pad a checkpoint's vocabulary, and returns the weights and the vocabulary size.

    A target's GGUF may leave that padding out, as Gemma 3's do. `stated` is the size in the drafter's config,
    and `tokens` is the target's.
    """
    if not 0 < stated - tokens <= _MAX_PADDING or stated % 64:
        return weights, stated
    by_token = ["embed_tokens.weight", "t2d", *([] if "d2t" in weights else ["lm_head.weight"])]
    padded = {key: each for key, each in weights.items() if key in by_token and each.shape[:1] == (stated,)}
    return weights | {
        key: replace(each, shape=(tokens, *each.shape[1:])) for key, each in padded.items()
    }, tokens
