"""Reads an assistant's config.json, and turns it into GGUF metadata."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from eagle3_convert.assistant.facts import LayerCache
from eagle3_convert.readers.config import CheckpointConfig
from eagle3_convert.readers.gguf_header import Metadata
from eagle3_convert.targets.conversion import MAX_LAYERS
from eagle3_convert.transformer.layer import refuse_settings
from eagle3_convert.transformer.rope import proportional_divisors
from eagle3_convert.writers import metadata

_SLIDING, _FULL = "sliding_attention", "full_attention"
_REMEDY = "Use an assistant that was trained without it."
# llama.cpp's graph allows only these values of these settings, which may also be absent.
_FIXED: dict[str, tuple[Any, ...]] = {
    "hidden_activation": ("gelu_pytorch_tanh",),
    "attention_bias": (False,),
    "attn_logit_softcapping": (),
    "enable_moe_block": (False,),
    "hidden_size_per_layer_input": (0,),
    "tie_word_embeddings": (True,),
    "use_bidirectional_attention": (False, "vision"),
    "use_double_wide_mlp": (False,),
}
# The converter reads these keys of text_config, or they play no part in an assistant's arithmetic.
KNOWN_KEYS = (
    *_FIXED, "attention_k_eq_v", "chunk_size_feed_forward", "final_logit_softcapping", "global_head_dim",
    "id2label", "is_encoder_decoder", "label2id", "num_global_key_value_heads", "num_kv_shared_layers",
    "output_attentions", "output_hidden_states", "per_layer_config", "return_dict",
    "vocab_size_per_layer_input",
)  # fmt: skip
# These are transformers' defaults.
_ROPE = {
    _SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    _FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_HEAD_SIZE, _FULL_HEAD_SIZE, _MAX_HEAD_SIZE = 256, 512, 1 << 14


@dataclass(frozen=True)
class AssistantSettings:
    """The sizes of an assistant, checked against what llama.cpp's graph can run."""

    config: CheckpointConfig  # overridden by its text_config
    layers: list[LayerCache]

    @classmethod
    def read(cls, outer: CheckpointConfig) -> "AssistantSettings":
        config = outer.overlaid("text_config")
        for section in (outer, config):
            refuse_settings(section, _FIXED, _REMEDY)
        count, types = config.count("num_hidden_layers"), config.get("layer_types")
        is_listed = isinstance(types, list) and len(types) == count <= MAX_LAYERS
        if not is_listed or set(map(str, types)) != {_SLIDING, _FULL} or types[-1] != _FULL:
            raise config.invalid(
                "layer_types", f"a list of {count} layer types that has {_SLIDING} and ends in {_FULL}"
            )
        if config.get("num_kv_shared_layers") not in (None, 0, count):
            raise config.unsupported("num_kv_shared_layers", "Every layer must read the target's KV cache.")
        layers = [_layer(config, index, kind == _SLIDING) for index, kind in enumerate(types)]
        if len(set(layers)) > 2:
            raise config.unsupported("per_layer_config", "Layers of one type must have one shape.")
        return cls(config, layers)

    def _rope(self, kind: str) -> CheckpointConfig:
        given = self.config.section("rope_parameters")
        rope = given.section(kind) if given.values else CheckpointConfig(_ROPE[kind], given.origin)
        if rope.get("rope_type", "default") != _ROPE[kind]["rope_type"]:
            raise rope.unsupported("rope_type", _REMEDY)
        if any(rope.get(key) not in (None, 1) for key in rope.values.keys() - _ROPE[kind].keys()):
            raise self.config.unsupported("rope_parameters", _REMEDY)
        return rope

    def rope_factors(self) -> NDArray[np.float32]:
        """Returns the RoPE frequency divisors of the full-attention layers."""
        rope, size = self._rope(_FULL), self.layers[-1].head_size
        if (fraction := rope.number("partial_rotary_factor", 1.0)) > 1:
            raise rope.invalid("partial_rotary_factor", "at most 1")
        return proportional_divisors(size, int(size * fraction / 2))

    def to_metadata(self) -> Metadata:
        """Returns the GGUF metadata, with keys that lack the architecture's prefix."""
        config, layers = self.config, self.layers
        sliding, full = next(each for each in layers if each.is_sliding), layers[-1]
        counts = {
            "block_count": len(layers),
            "nextn_predict_layers": len(layers),
            "context_length": config.count("max_position_embeddings", 131072),
            "embedding_length": config.count("hidden_size"),
            "embedding_length_out": config.count("backbone_hidden_size"),
            "embedding_length_per_layer_input": 0,
            "feed_forward_length": config.count("intermediate_size"),
            "attention.head_count": config.count("num_attention_heads"),
            "attention.head_count_kv": full.heads,
            "attention.shared_kv_layers": len(layers),
            "attention.sliding_window": config.count("sliding_window", 512),
        }
        for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
            counts |= {key: full.head_size, f"{key}_swa": sliding.head_size}
        if counts["embedding_length"] == counts["embedding_length_out"]:
            raise config.unsupported("backbone_hidden_size", "llama.cpp needs it to differ from hidden_size.")
        settings = {key: metadata.count(value) for key, value in counts.items()}
        if sliding.heads != full.heads:
            settings["attention.head_count_kv"] = metadata.integers([each.heads for each in layers])
        return settings | {
            "attention.sliding_window_pattern": metadata.flags([each.is_sliding for each in layers]),
            "attention.layer_norm_rms_epsilon": metadata.number(config.number("rms_norm_eps", 1e-6)),
            "rope.freq_base": metadata.number(self._rope(_FULL).number("rope_theta")),
            "rope.freq_base_swa": metadata.number(self._rope(_SLIDING).number("rope_theta")),
        }


def _layer(config: CheckpointConfig, index: int, is_sliding: bool) -> LayerCache:
    """Returns one layer's attention. Older configs give the full layers' sizes under keys of their own."""
    heads, size = config.count("num_key_value_heads"), config.count("head_dim", _HEAD_SIZE)
    if config.get("per_layer_config") is not None:
        by_layer = config.section("per_layer_config")
        # transformers pads these keys with zeros.
        own = by_layer.section(next((key for key in by_layer.values if key.zfill(9) == f"{index:09}"), ""))
        if own.values.keys() - {"head_dim", "num_key_value_heads"}:
            raise config.unsupported("per_layer_config", _REMEDY)
        heads, size = own.count("num_key_value_heads", heads), own.count("head_dim", size)
    elif not is_sliding:
        size = config.count("global_head_dim", _FULL_HEAD_SIZE)
        if config.flag("attention_k_eq_v"):
            heads = config.count("num_global_key_value_heads", heads)
    if size % 2 or size > _MAX_HEAD_SIZE:
        key = "head_dim" if is_sliding else "global_head_dim"
        raise config.invalid(key, f"an even number up to {_MAX_HEAD_SIZE}")
    if config.count("num_attention_heads") % heads:
        raise config.invalid("num_attention_heads", f"a multiple of the {heads} KV heads")
    return LayerCache(is_sliding, heads, size)
