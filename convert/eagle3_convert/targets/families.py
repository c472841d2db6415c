"""The table of the families of targets that convert."""

from dataclasses import dataclass, field
from typing import Any

from eagle3_convert.readers.config import CheckpointConfig
from eagle3_convert.targets.plan import Trait
from eagle3_convert.targets.setting_traits import (
    gemma_arithmetic,
    gemma_rope,
    gemma_windows,
    granite_multipliers,
    heads_fill_the_width,
    layers_without_rope,
    phi_positions,
    unapplied_window,
)
from eagle3_convert.targets.tensor_traits import (
    fused_matrices,
    gemma_norms,
    granite_experts,
    head_norms,
    qkv_biases,
    text_part,
)


@dataclass(frozen=True)
class Family:
    """The ways in which one family of models differs from the others in a GGUF."""

    name: str  # for messages
    classes: tuple[str, ...]  # its names in a config's `architectures`
    architecture: str  # its name in a GGUF
    traits: tuple[Trait, ...] = ()
    interleave: bool = False  # whether its graph rotates adjacent channels
    llama3_scaling: bool = False  # whether its graph takes a table of RoPE frequencies
    # These are the values that transformers gives to absent settings, where they are not Llama's.
    defaults: dict[str, Any] = field(default_factory=dict)


_QWEN_DEFAULTS = {"max_position_embeddings": 32768, "use_sliding_window": False}

FAMILIES = (
    Family("Llama", ("LlamaForCausalLM",), "llama", interleave=True, llama3_scaling=True),
    Family(
        "Mistral",
        ("MistralForCausalLM",),
        "llama",
        (unapplied_window,),
        interleave=True,
        llama3_scaling=True,
        defaults={"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    ),
    Family(
        "SmolLM3",
        ("SmolLM3ForCausalLM",),
        "smollm3",
        (layers_without_rope,),
        interleave=True,
        defaults=_QWEN_DEFAULTS | {"num_key_value_heads": 4, "rope_theta": 2e6, "tie_word_embeddings": True},
    ),
    Family(
        "Granite",
        ("GraniteForCausalLM",),
        "granite",
        (granite_multipliers,),
        interleave=True,
        llama3_scaling=True,
    ),
    Family(
        "Granite MoE",
        ("GraniteMoeForCausalLM", "GraniteMoeSharedForCausalLM"),
        "granitemoe",
        (granite_multipliers, granite_experts),
        interleave=True,
        llama3_scaling=True,
    ),
    Family(
        "Qwen2", ("Qwen2ForCausalLM",), "qwen2", (heads_fill_the_width, qkv_biases), defaults=_QWEN_DEFAULTS
    ),
    Family(
        "Qwen3", ("Qwen3ForCausalLM",), "qwen3", (head_norms,), defaults=_QWEN_DEFAULTS | {"head_dim": 128}
    ),
    Family(
        "Gemma 3",
        ("Gemma3ForCausalLM", "Gemma3ForConditionalGeneration"),
        "gemma3",
        (text_part, head_norms, gemma_norms, gemma_arithmetic, gemma_windows, gemma_rope),
        # The multimodal checkpoints list only the settings that differ from these.
        defaults={
            "vocab_size": 262208,
            "hidden_size": 2304,
            "intermediate_size": 9216,
            "num_hidden_layers": 26,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "max_position_embeddings": 131072,
            "query_pre_attn_scalar": 256,
            "sliding_window": 4096,
            "rope_theta": 1e6,
            "rope_local_base_freq": 1e4,
            "tie_word_embeddings": True,
        },
    ),
    Family(
        "Phi-3",
        ("Phi3ForCausalLM",),
        "phi3",
        (heads_fill_the_width, fused_matrices, phi_positions, unapplied_window),
        defaults={
            "max_position_embeddings": 4096,
            "original_max_position_embeddings": 4096,
            "rms_norm_eps": 1e-5,
        },
    ),
)


def family_of(config: CheckpointConfig) -> Family | None:
    return next((family for family in FAMILIES if config.architecture in family.classes), None)


def text_config(config: CheckpointConfig) -> CheckpointConfig:
    """Returns the settings of a checkpoint's language model, with its family's defaults for absent ones."""
    defaults = family.defaults if (family := family_of(config)) else {}
    return CheckpointConfig(defaults | config.overlaid("text_config").values, config.origin)
