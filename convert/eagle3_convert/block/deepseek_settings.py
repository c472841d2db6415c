"""Reads the settings of the DSpark stages from a DeepSeek-V4 or V4.1 config."""

from dataclasses import dataclass
from typing import Any

from eagle3_convert.block.common import REMEDY
from eagle3_convert.block.facts import STREAM_COPIES
from eagle3_convert.block.mxfp4 import GROUP_SIZE
from eagle3_convert.readers.config import CheckpointConfig
from eagle3_convert.readers.gguf_header import Metadata
from eagle3_convert.transformer.layer import MAX_HEAD_SIZE, refuse_settings
from eagle3_convert.writers import metadata

MAX_EXPERTS = 1024
_SQRT_SOFTPLUS = 4  # llama.cpp's number for that gating function

_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "hc_mult": (STREAM_COPIES,),
    "scoring_func": ("sqrtsoftplus",),
    "gate_temp": (1,),
    "hidden_act": ("silu",),
    "num_key_value_heads": (1,),
}
# These two tables map the config's keys to the GGUF's.
_COUNTS = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "num_attention_heads": "attention.head_count",
    "qk_rope_head_dim": "rope.dimension_count",
    "q_lora_rank": "attention.q_lora_rank",
    "sliding_window": "attention.sliding_window",
    "o_groups": "attention.output_group_count",
    "o_lora_rank": "attention.output_lora_rank",
    "moe_intermediate_size": "expert_feed_forward_length",
    "n_shared_experts": "expert_shared_count",
    "hc_mult": "hyper_connection.count",
    "hc_sinkhorn_iters": "hyper_connection.sinkhorn_iterations",
}
_NUMBERS = {
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "routed_scaling_factor": "expert_weights_scale",
    "hc_eps": "hyper_connection.epsilon",
}


@dataclass(frozen=True)
class StageSettings:
    """The settings that all layers (stages) of a DeepSeek DSpark drafter have in common."""

    config: CheckpointConfig
    # True for V4.1, where each sublayer's hyper-connection uses input weights from the sublayer before.
    single_pass: bool
    experts: int
    used_experts: int

    @classmethod
    def read(cls, config: CheckpointConfig, *, single_pass: bool) -> "StageSettings":
        refuse_settings(config, _NEUTRAL_VALUES, REMEDY)
        prefix = "dspark_" if single_pass else ""
        all_key, used_key = f"{prefix}n_routed_experts", f"{prefix}num_experts_per_tok"
        count = config.count
        for key, holds, expected in (
            (all_key, count(all_key) <= MAX_EXPERTS, f"at most {MAX_EXPERTS}"),
            (used_key, count(used_key) <= count(all_key), f"at most {all_key}"),
            ("o_groups", count("num_attention_heads") % count("o_groups") == 0, "a divisor of the heads"),
            (
                "head_dim",
                count("head_dim") in range(2, MAX_HEAD_SIZE + 1, 2),
                f"even, and at most {MAX_HEAD_SIZE}",
            ),
            (
                "qk_rope_head_dim",
                count("qk_rope_head_dim") in range(2, count("head_dim") + 1, 2),
                "even, and at most head_dim",
            ),
            *(
                (key, count(key) % GROUP_SIZE == 0, f"a multiple of {GROUP_SIZE}")
                for key in ("hidden_size", "moe_intermediate_size")
            ),
        ):
            if not holds:
                raise config.invalid(key, expected)
        return cls(config, single_pass, count(all_key), count(used_key))

    def metadata(self, stages: int, rope_base: float | None) -> Metadata:
        """Returns the GGUF metadata, with keys that lack the architecture's prefix.

        The stages never compress their KV cache, and so never scale their RoPE.
        """
        config = self.config
        limits = metadata.numbers([config.number("swiglu_limit")] * stages)
        head_size = metadata.count(config.count("head_dim"))
        return {
            "block_count": metadata.count(stages),
            **{key: metadata.count(config.count(own)) for own, key in _COUNTS.items()},
            **{key: metadata.number(config.number(own)) for own, key in _NUMBERS.items()},
            "feed_forward_length": metadata.count(config.count("moe_intermediate_size")),
            "attention.head_count_kv": metadata.count(1),
            "attention.key_length": head_size,
            "attention.value_length": head_size,
            "attention.compress_ratios": metadata.integers([0] * stages),
            "rope.freq_base": metadata.number(rope_base or config.number("rope_theta")),
            "expert_count": metadata.count(self.experts),
            "expert_used_count": metadata.count(self.used_experts),
            "expert_weights_norm": metadata.flag(config.flag("norm_topk_prob")),
            "expert_gating_func": metadata.count(_SQRT_SOFTPLUS),
            "swiglu_clamp_exp": limits,
            "swiglu_clamp_shexp": limits,
            "hyper_connection.single_pass": metadata.flag(self.single_pass),
            "sample_from_anchor": metadata.flag(True),
            "has_confidence_head": metadata.flag(True),
            **({} if self.single_pass else _main_model_settings(config)),
        }


def _main_model_settings(config: CheckpointConfig) -> Metadata:
    """Returns the settings that llama.cpp's converter carries over for V4, though no stage reads them."""
    scaling = config.section("rope_scaling")
    settings = {"hash_layer_count": metadata.count(0)}
    if "yarn" in (scaling.get("type"), scaling.get("rope_type")):
        settings["rope.scaling.type"] = metadata.text("yarn")
    for section, own, key in (
        (config, "index_n_heads", "attention.indexer.head_count"),
        (config, "index_head_dim", "attention.indexer.key_length"),
        (config, "index_topk", "attention.indexer.top_k"),
        (scaling, "original_max_position_embeddings", "rope.scaling.original_context_length"),
    ):
        if section.get(own):
            settings[key] = metadata.count(section.count(own))
    for section, own, key in (
        (config, "compress_rope_theta", "attention.compress_rope_freq_base"),
        (scaling, "factor", "rope.scaling.factor"),
        (scaling, "beta_fast", "rope.scaling.yarn_beta_fast"),
        (scaling, "beta_slow", "rope.scaling.yarn_beta_slow"),
    ):
        if section.get(own):
            settings[key] = metadata.number(section.number(own))
    return settings
