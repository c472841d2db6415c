"""The models that are used when none is named."""

from pathlib import Path

from eagle3_convert.readers.sources import ModelArgument

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
TARGET_OF_LONE_DRAFTER = "HuggingFaceTB/SmolLM2-135M-Instruct"  # for -md without -m
# This is a complete GGUF for that target, which needs no unpacking. It is never chosen by default.
EXAMPLE_DRAFTER = Path(__file__).parents[1] / "data" / "SmolLM2-135M-Instruct-eagle3-Q8_0.gguf"
NO_DRAFTER = "none"  # As -md, this leaves even a known target to the lookup.


def target_argument(model: ModelArgument | None, draft: ModelArgument | None) -> ModelArgument:
    """Returns `model`, or what -m means when it is left out."""
    if model is not None:
        return model
    return DEFAULT_MODEL if draft is None or draft == NO_DRAFTER else TARGET_OF_LONE_DRAFTER
