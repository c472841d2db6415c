"""Reads the settings of a Llama-style layer, and lists its tensors, for both targets and drafters."""

from dataclasses import dataclass
from typing import Any

from eagle3_convert.readers.config import CheckpointConfig
from eagle3_convert.readers.gguf_header import Metadata
from eagle3_convert.readers.manifest import TensorEntry
from eagle3_convert.transformer.rope import Rope
from eagle3_convert.writers import metadata

MAX_HEAD_SIZE = 4096

# These settings change a layer's arithmetic, so they are refused unless they have a value listed here.
_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "hidden_activation": ("silu", "swish"),
    "use_rotary_pos_emb": (True,),
    "norm_type": ("rms", "rmsnorm", "rms_norm"),
    "scale_emb": (1,),
    "scale_depth": (),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "use_bidirectional_attention": (False,),
    "attention_multiplier": (),
    "query_pre_attn_scalar": (),
    "embedding_multiplier": (1,),
    "residual_multiplier": (1,),
    "logits_scaling": (1,),
    "logit_scale": (1,),
    "attn_logit_softcapping": (0,),
    "final_logit_softcapping": (0,),
    "clip_qkv": (),
    "swiglu_limit": (),
    "no_rope_layers": ([],),
    "attention_chunk_size": (),
    "kv_lora_rank": (),
    "q_lora_rank": (),
}
# These are refused only in targets. In a drafter they are either supported or judged by its tensors,
# because drafters' configs keep settings that they do not use.
_NEUTRAL_IN_TARGETS: dict[str, tuple[Any, ...]] = {
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "qkv_bias": (False,),
    "use_qk_norm": (False,),
    "qk_norm": (False,),
    "partial_rotary_factor": (1,),
    "rotary_pct": (1,),
    "rotary_dim": (),
    "num_experts": (0,),
    "num_local_experts": (0,),
    "n_routed_experts": (0,),
    "quantization_config": ({},),
}


def refuse_settings(
    config: CheckpointConfig, neutral_values: dict[str, tuple[Any, ...]], remedy: str
) -> None:
    """Refuses any key of `neutral_values` that the config sets to a value not listed for it."""
    for key, neutral in neutral_values.items():
        if config.get(key) not in (None, *neutral):
            raise config.unsupported(key, remedy)


def sliding_window(config: CheckpointConfig, remedy: str) -> int:
    """Returns the size of the sliding attention window, or 0 if there is none."""
    # A window size alone means little: configs inherit one from the target and switch it off.
    if isinstance(kinds := config.get("layer_types"), list):
        if any(kind not in ("full_attention", "sliding_attention") for kind in kinds):
            raise config.unsupported("layer_types", remedy)
        return config.count("sliding_window") if "sliding_attention" in kinds else 0
    is_active = config.get("sliding_window") and config.get("use_sliding_window", True)
    return config.count("sliding_window") if is_active else 0


@dataclass(frozen=True)
class LayerSettings:
    """The sizes, the norm's epsilon and the RoPE settings of a Llama-style layer."""

    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_size: int
    norm_epsilon: float
    context_length: int
    rope: Rope

    @classmethod
    def read(
        cls,
        config: CheckpointConfig,
        remedy: str,
        *,
        for_drafter: bool = False,
        rope_base: float | None = None,
    ) -> "LayerSettings":
        """Reads the settings from a config. `remedy` tells the user what to do about an unsupported one."""
        refuse_settings(config, _NEUTRAL_VALUES, remedy)
        if not for_drafter:
            refuse_settings(config, _NEUTRAL_IN_TARGETS, remedy)
            if sliding_window(config, remedy):
                raise config.unsupported("sliding_window", remedy)
        width, heads = config.count("hidden_size"), config.count("num_attention_heads")
        kv_heads = config.count("num_key_value_heads", heads)
        if heads % kv_heads:
            raise config.invalid("num_key_value_heads", f"a divisor of num_attention_heads ({heads})")
        if config.get("head_dim") is None and width % heads:
            raise config.invalid("num_attention_heads", f"a divisor of hidden_size ({width})")
        head_size = config.count("head_dim", width // heads)
        if head_size % 2 or head_size > MAX_HEAD_SIZE:
            raise config.invalid("head_dim", f"even and at most {MAX_HEAD_SIZE} (it comes to {head_size})")
        return cls(
            width=width,
            mlp_width=config.count("intermediate_size"),
            heads=heads,
            kv_heads=kv_heads,
            head_size=head_size,
            norm_epsilon=config.number("rms_norm_eps", 1e-6),
            context_length=config.count("max_position_embeddings", 2048),
            rope=Rope.read(config, head_size, remedy, for_drafter=for_drafter, base=rope_base),
        )

    def metadata(self) -> Metadata:
        """Returns the GGUF metadata, with keys that lack the architecture's prefix."""
        return {
            "context_length": metadata.count(self.context_length),
            "embedding_length": metadata.count(self.width),
            "feed_forward_length": metadata.count(self.mlp_width),
            "attention.head_count": metadata.count(self.heads),
            "attention.head_count_kv": metadata.count(self.kv_heads),
            "attention.key_length": metadata.count(self.head_size),
            "attention.value_length": metadata.count(self.head_size),
            "attention.layer_norm_rms_epsilon": metadata.number(self.norm_epsilon),
            "rope.dimension_count": metadata.count(self.rope.rotated or self.head_size),
            **self.rope.metadata(),
        }

    def entries(self, prefix: str, block: int, *, input_width: int, interleave: bool) -> list[TensorEntry]:
        """Lists the tensors of layer number `block`, whose names in the checkpoint start with `prefix`.

        `interleave` reorders q and k for graphs that rotate adjacent channels.
        """
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        rotary = self.head_size if interleave else None
        return [
            TensorEntry(
                f"{prefix}{source}.weight",
                f"blk.{block}.{name}.weight",
                shape,
                rotary_head,
                self.rope.rotated,
            )
            for source, name, shape, rotary_head in (
                ("input_layernorm", "attn_norm", (self.width,), None),
                ("self_attn.q_proj", "attn_q", (queries, input_width), rotary),
                ("self_attn.k_proj", "attn_k", (keys, input_width), rotary),
                ("self_attn.v_proj", "attn_v", (keys, input_width), None),
                ("self_attn.o_proj", "attn_output", (self.width, queries), None),
                ("post_attention_layernorm", "ffn_norm", (self.width,), None),
                ("mlp.gate_proj", "ffn_gate", (self.mlp_width, self.width), None),
                ("mlp.up_proj", "ffn_up", (self.mlp_width, self.width), None),
                ("mlp.down_proj", "ffn_down", (self.width, self.mlp_width), None),
            )
        ]

    def head_norms(self, prefix: str, block: int) -> list[TensorEntry]:
        """Lists the norms that Qwen3 applies to each head's queries and keys."""
        return [
            TensorEntry(
                f"{prefix}self_attn.{x}_norm.weight", f"blk.{block}.attn_{x}_norm.weight", (self.head_size,)
            )
            for x in "qk"
        ]

    def derived_tensors(self) -> dict[str, Any]:
        """Returns the tensors that are computed from the config, by their GGUF names."""
        divisors = self.rope.frequency_divisors
        return {} if divisors is None else {"rope_freqs.weight": divisors}
