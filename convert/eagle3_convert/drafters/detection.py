"""Tells from a config.json whether a checkpoint holds a drafter, and which target it names."""

from eagle3_convert.readers.config import CheckpointConfig

DEEPSEEK_V4, DEEPSEEK_V41 = "DeepseekV4ForCausalLM", "DeepseekV41ForCausalLM"
_DRAFTER_WORDS = ("eagle", "draft", "dflash", "dspark", "speculator", "medusa", "assistant")


def holds_dspark(config: CheckpointConfig) -> bool:
    """Tells whether this is a full model that ships with a DSpark drafter, and so can be given as either."""
    is_deepseek = config.architecture in (DEEPSEEK_V4, DEEPSEEK_V41, "DeepseekV4DSparkModel")
    return is_deepseek and config.overlaid("text_config").get("dspark_block_size") is not None


def is_drafter(config: CheckpointConfig) -> bool:
    """Tells whether this is a drafter of any kind, supported or not, rather than a full model."""
    name = config.architecture.lower()
    return (
        any(mark in name for mark in _DRAFTER_WORDS)
        or any(key in config.values for key in ("draft_vocab_size", "speculators_config", "eagle_config"))
        # SafeAILab's drafters call themselves Llama or Qwen2, and only their single layer gives them away.
        or (name in ("llamaforcausallm", "qwen2forcausallm") and config.get("num_hidden_layers") == 1)
    )


def named_target(config: CheckpointConfig) -> str | None:
    """Returns the path or Hugging Face id of the target that a drafter's config names, if any."""
    names = (
        config.section("speculators_config").section("verifier").get("name_or_path"),
        config.get("target_model_name_or_path"),
        config.get("base_model_name_or_path"),
    )
    return next((name for name in names if isinstance(name, str) and name), None)
