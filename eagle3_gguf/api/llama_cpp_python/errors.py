"""Our errors, as the built-in types that programs written for llama-cpp-python catch."""

from eagle3_convert.errors import Eagle3Error


class ArgumentError(Eagle3Error, ValueError):
    """An argument is wrong or is not supported, or the model cannot be loaded."""


class UnsupportedMemberError(Eagle3Error, AttributeError):
    """llama-cpp-python's `Llama` has this method or attribute, and ours does not."""
