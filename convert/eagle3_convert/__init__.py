"""Hugging Face checkpoints to GGUF, without llama.cpp or transformers."""

from eagle3_convert.drafter import convert_drafter
from eagle3_convert.drafters.overrides import Overrides
from eagle3_convert.errors import Eagle3Error
from eagle3_convert.targets.conversion import convert_target

__all__ = ["Eagle3Error", "Overrides", "convert_drafter", "convert_target"]
