"""Converts Hugging Face checkpoints to GGUF, without llama.cpp or transformers.

Imports go one way, from the first of these layers to the last: the modules in this folder; `eagle3`, `block`
and `assistant`, which do not import each other; then `drafters`, `targets`, `transformer`, `writers`,
`readers`, `files` and `errors`.
"""
# ruff: noqa: E402

from eagle3_convert import _moved

_moved.install(__name__)  # The modules below have old names too, which are added as they are imported.

from eagle3_convert.drafter import convert_drafter
from eagle3_convert.drafters.overrides import Overrides
from eagle3_convert.errors import Eagle3Error
from eagle3_convert.targets.conversion import convert_target

__all__ = ["Eagle3Error", "Overrides", "convert_drafter", "convert_target"]
