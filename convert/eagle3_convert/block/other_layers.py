"""Describes how the layers of Gemma 4's and MiniMax's DSpark drafters differ from Qwen3's."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from eagle3_convert.block.common import REMEDY, without
from eagle3_convert.block.qwen3_layers import Qwen3Layers
from eagle3_convert.readers.config import CheckpointConfig
from eagle3_convert.readers.gguf_header import Metadata
from eagle3_convert.readers.manifest import TensorEntry
from eagle3_convert.readers.weights import Weight
from eagle3_convert.transformer.layer import refuse_settings
from eagle3_convert.transformer.rope import proportional_divisors
from eagle3_convert.writers import metadata

_GELU, _CLAMPED_SWIGLU = "gelu_pytorch_tanh", "swigluoai"
_GEMMA_ROPE = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}  # its default
_MINIMAX_PREFIX = "language_model.model.dspark."
# llama.cpp's graph has these values built in.
_MINIMAX_VALUES: dict[str, tuple[Any, ...]] = {
    "hidden_act": (_CLAMPED_SWIGLU,),
    "swiglu_alpha": (1.702,),
    "swiglu_limit": (7,),
    "use_gemma_norm": (True,),
    "qk_norm_type": ("per_head",),
    "dspark_markov_head_type": ("vanilla",),
    "dspark_hybrid_context_fusion": (False,),
}


class Gemma4Layers(Qwen3Layers):
    """Gemma 4's full-attention layers. One matrix gives keys and values, and each sublayer ends in a norm."""

    suits_own_graph = False
    keeps_whole_head = True

    @classmethod
    def read(cls, config: CheckpointConfig, rope_base: float | None) -> "Gemma4Layers":
        refuse_settings(config, {"hidden_activation": (_GELU,), "enable_moe_block": (False,)}, REMEDY)
        if not config.flag("attention_k_eq_v"):
            raise config.unsupported("attention_k_eq_v", "Use a drafter whose keys are also its values.")
        kinds = config.get("layer_types", [])
        if not isinstance(kinds, list) or any(kind != "full_attention" for kind in kinds):
            raise config.unsupported("layer_types", "Use a drafter whose layers all have full attention.")
        stated = config.section("rope_parameters").overlaid("full_attention")
        rope = stated if stated.values else CheckpointConfig(_GEMMA_ROPE, config.origin)
        refuse_settings(rope, {"rope_type": ("default", "proportional"), "factor": (1,)}, REMEDY)
        size = config.count("global_head_dim")
        as_qwen3 = {
            "head_dim": size,
            "num_key_value_heads": config.count("num_global_key_value_heads"),
            "rope_parameters": {"rope_theta": rope.number("rope_theta")},
            "hidden_activation": None,
        }
        sizes = Qwen3Layers.read(replace(config, values=config.values | as_qwen3), rope_base).sizes
        if rope.get("rope_type") == "proportional":
            pairs = rope.number("partial_rotary_factor", 0.25) * size / 2
            if not pairs.is_integer() or pairs > size / 2:
                raise rope.invalid(
                    "partial_rotary_factor", "such that whole pairs of a head's channels rotate"
                )
            divisors = proportional_divisors(size, int(pairs))
            sizes = replace(sizes, rope=replace(sizes.rope, frequency_divisors=divisors))
        return cls(config, sizes)

    def as_qwen3(self, weights: dict[str, Weight]) -> dict[str, Weight]:
        return {
            key.replace("confidence_proj.", "confidence_head.proj."): each for key, each in weights.items()
        }

    def metadata(self) -> Metadata:
        return super().metadata() | {
            "embedding_scale": metadata.number(self.sizes.width**0.5),
            "attention.scale": metadata.number(1.0),
            "hidden_activation": metadata.text(_GELU),
        }

    def entries(self, index: int, weights: dict[str, Weight]) -> list[TensorEntry]:
        # Qwen3's name for the norm before the MLP is Gemma's name for the one after attention.
        dropped = ("attn_v.weight", "ffn_norm.weight")
        shared = [each for each in super().entries(index, weights) if not each.name.endswith(dropped)]
        return shared + [
            TensorEntry(f"layers.{index}.{source}", f"blk.{index}.{name}.weight", (size,))
            for source, name, size in (
                ("post_attention_layernorm.weight", "post_attention_norm", self.sizes.width),
                ("pre_feedforward_layernorm.weight", "ffn_norm", self.sizes.width),
                ("post_feedforward_layernorm.weight", "post_ffw_norm", self.sizes.width),
                ("layer_scalar", "layer_output_scale", 1),
            )
        ]


class MiniMaxLayers(Qwen3Layers):
    """MiniMax-M3's dense layers. Their SwiGLU is clamped, and their norms store each gain minus 1."""

    @classmethod
    def read(cls, config: CheckpointConfig, rope_base: float | None) -> "MiniMaxLayers":
        refuse_settings(config, _MINIMAX_VALUES, REMEDY)
        # Its intermediate_size is the width of the target's experts.
        values = config.values | {"intermediate_size": config.count("dspark_ffn_hidden_size")}
        plain = without(replace(config, values=values), *_MINIMAX_VALUES)
        return cls(config, Qwen3Layers.read(plain, rope_base).sizes)

    def as_qwen3(self, weights: dict[str, Weight]) -> dict[str, Weight]:
        renamed = {}
        for key, weight in weights.items():
            name = key.removeprefix(_MINIMAX_PREFIX).replace(".decoder_layer.", ".").removeprefix("final_")
            gains = Weight(weight.shape, weight.type, partial(_read_gains, weight))
            renamed[name] = gains if name.endswith("norm.weight") else weight
        return renamed

    def metadata(self) -> Metadata:
        return super().metadata() | {"hidden_activation": metadata.text(_CLAMPED_SWIGLU)}


def _read_gains(weight: Weight, start: int, stop: int) -> NDArray[Any]:
    return np.asarray(weight.read_rows(start, stop) + 1)
