"""The models that are used when none is named."""

from pathlib import Path

from eagle3_convert.readers.sources import ModelArgument

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
NO_DRAFTER = "none"  # as -md, leaves even a known target to the lookup
# The target of a drafter that is given without one, and a whole drafter for it that needs no unpacking.
DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
BUNDLED_DRAFTER = Path(__file__).parents[1] / "data" / "SmolLM2-135M-Instruct-eagle3-Q8_0.gguf"


def target_argument(model: ModelArgument | None, draft: ModelArgument | None) -> ModelArgument:
    """What -m means when it is left out."""
    if model is not None:
        return model
    return DEFAULT_MODEL if draft is None or draft == NO_DRAFTER else DEFAULT_TARGET
