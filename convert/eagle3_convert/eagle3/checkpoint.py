"""Reads an EAGLE-3 checkpoint's config and tensors. Where they disagree, the tensors count."""

from dataclasses import dataclass
from typing import Any

from eagle3_convert.drafters.layer_options import ACTIVATION_KEYS, USUAL_ACTIVATION, read_activation
from eagle3_convert.drafters.overrides import NO_OVERRIDES, Overrides
from eagle3_convert.drafters.tensors import CHECKPOINT_EMBEDDING, with_common_names
from eagle3_convert.eagle3.dialects import Dialect, find_dialect
from eagle3_convert.eagle3.tensors import layer_prefixes, refuse_inexpressible, unfused
from eagle3_convert.readers.config import CheckpointConfig
from eagle3_convert.readers.fp8 import dequantised
from eagle3_convert.readers.sources import Checkpoint
from eagle3_convert.readers.weights import Weight, open_weights
from eagle3_convert.transformer.layer import LayerSettings, refuse_settings, sliding_window

INPUT_NORM = "input_norm.weight"
FC_BIAS = "fc.bias"

_REMEDY = "Use a drafter that was trained without it."
# These select variants that are not supported, unless they have a value listed here.
NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "use_aux_hidden_state": (True,),
    "use_input_layernorm_in_first_layer": (True,),
    "use_last_layernorm": (True,),
    "use_mtp_layernorm": (False,),
    "parallel_draft_step": (1,),
    "parallel_drafting": (False,),
    "rope_is_neox_style": (True,),
}
# speculators builds the layer of the type that it names. These differ from Llama's only by tensors.
_LLAMA_LIKE = ("llama", "mistral", "qwen2", "qwen3")


def tap_norm(index: int) -> str:
    """Returns the checkpoint's name for the norm of one tap."""
    return f"fc_norm.{index}.weight"


@dataclass(frozen=True)
class Eagle3Checkpoint:
    """An EAGLE-3 drafter's settings and weights, in a form that is the same for every trainer."""

    name: str
    dialect: Dialect
    config: CheckpointConfig  # overridden by its nested sections
    layer: LayerSettings
    weights: dict[str, Weight]
    norm_before_residual: bool
    norm_output: bool
    sliding_window: int
    layer_prefixes: tuple[str, ...] = ()  # the start of the names of each layer's tensors
    activation: str = USUAL_ACTIVATION

    @classmethod
    def read(cls, checkpoint: Checkpoint, overrides: Overrides = NO_OVERRIDES) -> "Eagle3Checkpoint":
        name, config = checkpoint.argument, read_eagle3_config(checkpoint)
        activation = read_activation(config)
        plain = CheckpointConfig(config.values | dict.fromkeys(ACTIVATION_KEYS), config.origin)
        layer = LayerSettings.read(plain, _REMEDY, for_drafter=True, rope_base=overrides.rope_base)
        weights = with_common_names(dequantised(open_weights(checkpoint), config, name), name)
        dialect = find_dialect(checkpoint.config, weights)
        refuse_inexpressible(weights, dialect.layer_prefix, name)
        for prefix in (prefixes := layer_prefixes(weights, dialect.layer_prefix, name)):
            weights = unfused(weights, prefix, layer)
        residual, output = (
            config.flag(key) if (given := getattr(overrides, key)) is None else given
            for key in ("norm_before_residual", "norm_output")
        )
        return cls(
            name,
            dialect,
            config,
            layer,
            weights,
            residual,
            output,
            sliding_window(config, _REMEDY),
            prefixes,
            activation,
        )

    @property
    def ties_head(self) -> bool:
        """Tells whether the drafter's own embedding also serves as its head."""
        lacks_head = not {"lm_head.weight", "d2t"} & self.weights.keys()
        return lacks_head and CHECKPOINT_EMBEDDING in self.weights and self.config.flag("tie_word_embeddings")


def read_eagle3_config(checkpoint: Checkpoint) -> CheckpointConfig:
    """Returns the config, overridden by its nested sections.

    It refuses what the config alone rules out, before any weights are fetched.
    """
    find_dialect(checkpoint.config)
    config = checkpoint.config.overlaid("transformer_layer_config").overlaid("eagle_config")
    for section in (checkpoint.config, config):
        refuse_settings(section, NEUTRAL_VALUES, _REMEDY)
    if config.section("transformer_layer_config").get("model_type", "llama") not in _LLAMA_LIKE:
        raise config.unsupported("model_type", "Use a drafter with a Llama layer.")
    return config
