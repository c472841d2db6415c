"""The traits that convert the settings which a family of targets has and Llama lacks."""

import logging
import math

import numpy as np
from numpy.typing import NDArray

from eagle3_convert.readers.config import CheckpointConfig
from eagle3_convert.targets.plan import TargetPlan, trait
from eagle3_convert.transformer.layer import refuse_settings, sliding_window
from eagle3_convert.transformer.rope import DEFAULT_BASE, Rope, rotated_channels
from eagle3_convert.writers import metadata

_GRANITE_MULTIPLIERS = {
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
_ROPE_SECTIONS = ("rope_scaling", "rope_parameters")
_LONG_ROPE_NAMES = ("longrope", "su", "yarn")  # In Phi-3, transformers takes all three for LongRoPE.

# These values are built into llama.cpp's graphs.
_SMOLLM3_PERIOD = 4  # The last layer of each period has no RoPE.
_GEMMA_PERIOD = 6  # The last layer of each period has no sliding window, unless the GGUF lists the layers.
_GEMMA_27B_LAYERS = 62

logger = logging.getLogger(__name__)


def _all_but_each_last(period: int, layers: int) -> list[bool]:
    """Returns a flag for each layer, which is false for the last layer of each period."""
    return [(index + 1) % period != 0 for index in range(layers)]


@trait()
def heads_fill_the_width(plan: TargetPlan) -> None:
    """Requires head_dim to be hidden_size / num_attention_heads, for graphs that assume it."""
    if plan.layer.heads * plan.layer.head_size != plan.layer.width:
        raise plan.config.unsupported("head_dim", plan.remedy)


@trait("sliding_window", "layer_types")
def unapplied_window(plan: TargetPlan) -> None:
    """Warns of a sliding window, for published models whose graph in llama.cpp has none."""
    if 0 < (window := sliding_window(plan.config, plan.remedy)) < plan.layer.context_length:
        logger.warning(
            "%s, but llama.cpp attends to the whole context for this architecture. "
            "Past %d tokens, the output can differ from that of transformers.",
            plan.config.describe("sliding_window"),
            window,
        )


@trait("no_rope_layers")
def layers_without_rope(plan: TargetPlan) -> None:
    """Checks that RoPE is left out of the layers in which llama.cpp's SmolLM3 graph leaves it out."""
    config, layers = plan.config, len(plan.layers)
    key = "no_rope_layer_interval" if config.get("no_rope_layers") is None else "no_rope_layers"
    has_rope = config.get(key)
    if key == "no_rope_layer_interval":
        has_rope = _all_but_each_last(config.count(key, _SMOLLM3_PERIOD), layers)
    built_in = _all_but_each_last(_SMOLLM3_PERIOD, layers)
    if not isinstance(has_rope, list) or has_rope[:layers] != built_in:
        raise config.unsupported(
            key, f"llama.cpp omits RoPE in every {_SMOLLM3_PERIOD}th layer, and no other."
        )
    plan.settings["attention.rope_pattern"] = metadata.flags(built_in)


@trait(*_GRANITE_MULTIPLIERS)
def granite_multipliers(plan: TargetPlan) -> None:
    """Converts the factors on attention scores, the embedding, each layer's outputs and the logits."""
    for key, name in _GRANITE_MULTIPLIERS.items():
        plan.settings[name] = metadata.number(plan.config.number(key, 1.0))


@trait("hidden_act", "hidden_activation", "query_pre_attn_scalar", "final_logit_softcapping")
def gemma_arithmetic(plan: TargetPlan) -> None:
    """Converts the cap on logits, and checks the activation and the query scale that llama.cpp fixes."""
    config, layer = plan.config, plan.layer
    # transformers ignores hidden_act in Gemma 3.
    refuse_settings(config, {"hidden_activation": ("gelu_pytorch_tanh",)}, "llama.cpp runs only GELU here.")
    scalar = layer.width // layer.heads if len(plan.layers) == _GEMMA_27B_LAYERS else layer.head_size
    if config.number("query_pre_attn_scalar") != scalar:
        raise config.unsupported(
            "query_pre_attn_scalar", f"llama.cpp uses {scalar} for a model of this shape."
        )
    if config.get("final_logit_softcapping"):
        plan.settings["final_logit_softcapping"] = metadata.number(config.number("final_logit_softcapping"))


@trait("sliding_window", "layer_types")
def gemma_windows(plan: TargetPlan) -> None:
    """Converts the sliding window, and says which layers have it."""
    config, layers = plan.config, len(plan.layers)
    if (kinds := config.get("layer_types")) is None:
        slides = _all_but_each_last(config.count("sliding_window_pattern", _GEMMA_PERIOD), layers)
    elif isinstance(kinds, list) and len(kinds) == layers:
        sliding_window(config, plan.remedy)  # This refuses other kinds of layer.
        slides = [kind == "sliding_attention" for kind in kinds]
    else:
        raise config.invalid("layer_types", f"a list of {layers} names")
    if any(slides):
        plan.settings["attention.sliding_window"] = metadata.count(config.count("sliding_window"))
    if any(slides) and slides != _all_but_each_last(_GEMMA_PERIOD, layers):
        plan.settings["attention.sliding_window_pattern"] = metadata.flags(slides)


@trait(*_ROPE_SECTIONS)
def gemma_rope(plan: TargetPlan) -> None:
    """Converts the two RoPEs. Only that of the layers with no sliding window can be scaled, and linearly."""
    config = plan.config
    by_layer, scaling = config.section("rope_parameters"), config.section("rope_scaling")
    if by_layer.values.keys() - {"full_attention", "sliding_attention"}:
        raise config.unsupported("rope_parameters", plan.remedy)

    def read(parameters: CheckpointConfig, base_key: str, kinds: tuple[str, ...], key: str) -> Rope:
        alone = {"rope_theta": config.number(base_key), key: parameters.values}
        rope = Rope.read(CheckpointConfig(alone, config.origin), plan.layer.head_size, plan.remedy)
        if rope.kind not in kinds:
            raise config.unsupported(key, plan.remedy)
        return rope

    full = by_layer.section("full_attention").with_values(scaling)
    key = "rope_scaling" if scaling.values else "rope_parameters"
    plan.settings |= read(full, "rope_theta", ("default", "linear"), key).metadata()
    local = read(
        by_layer.section("sliding_attention"), "rope_local_base_freq", ("default",), "rope_parameters"
    )
    plan.settings["rope.freq_base_swa"] = metadata.number(local.base)


@trait(*_ROPE_SECTIONS, "partial_rotary_factor")
def phi_positions(plan: TargetPlan) -> None:
    """Converts partial rotary and LongRoPE, and records the sliding window as llama.cpp's converter does."""
    config = plan.config
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    scaling = config.section(key)
    kind = scaling.get("rope_type", scaling.get("type", "default"))
    if (
        kind not in ("default", *_LONG_ROPE_NAMES)
        or scaling.get("short_mscale")
        or scaling.get("long_mscale")
    ):
        raise config.unsupported(key, plan.remedy)
    parameters = config.with_values(scaling)
    rotated = rotated_channels(parameters, plan.layer.head_size)
    original = config.count("original_max_position_embeddings")
    plan.settings |= {
        "rope.freq_base": metadata.number(parameters.number("rope_theta", DEFAULT_BASE)),
        "rope.dimension_count": metadata.count(rotated),
        "rope.scaling.original_context_length": metadata.count(original),
        "attention.sliding_window": metadata.count(sliding_window(config, plan.remedy)),
    }
    if kind == "default":
        return
    factor = max(1, scaling.number("factor", plan.layer.context_length / original))
    magnitude = math.sqrt(1 + math.log(factor) / math.log(max(2, original)))
    plan.settings["rope.scaling.attn_factor"] = metadata.number(scaling.number("attention_factor", magnitude))
    for length in ("long", "short"):
        plan.derived[f"rope_factors_{length}.weight"] = _divisors(scaling, f"{length}_factor", rotated // 2)


def _divisors(scaling: CheckpointConfig, key: str, count: int) -> NDArray[np.float32]:
    values = scaling.get(key)
    if not isinstance(values, list) or len(values) != count:
        raise scaling.invalid(key, f"a list of {count} numbers")
    return np.array(
        [CheckpointConfig({key: each}, scaling.origin).number(key) for each in values], np.float32
    )
