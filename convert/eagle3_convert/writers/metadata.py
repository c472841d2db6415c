"""Builds GGUF metadata values, with one short function for each type."""

from collections.abc import Sequence

from gguf import GGUFValue, GGUFValueType

from eagle3_convert.errors import Eagle3Error

_EXCERPT_MARGIN = 20  # characters shown on each side of one that cannot be encoded


def count(value: int) -> GGUFValue:
    return GGUFValue(value, GGUFValueType.UINT32)


def number(value: float) -> GGUFValue:
    return GGUFValue(value, GGUFValueType.FLOAT32)


def flag(value: bool) -> GGUFValue:
    return GGUFValue(value, GGUFValueType.BOOL)


def text(value: str) -> GGUFValue:
    """Returns a string value, and refuses text that UTF-8 cannot encode, so that none is silently altered."""
    try:
        return GGUFValue(value.encode(), GGUFValueType.STRING)
    except UnicodeEncodeError as error:
        excerpt = value[max(0, error.start - _EXCERPT_MARGIN) : error.start + 1 + _EXCERPT_MARGIN]
        raise Eagle3Error(
            f"Cannot store the text around {excerpt!a} in a GGUF: it holds an unpaired surrogate, which "
            "UTF-8 cannot encode. Correct that escape in the checkpoint's JSON, such as the chat_template in "
            "its tokenizer_config.json."
        ) from error


def integers(values: Sequence[int]) -> GGUFValue:
    return GGUFValue(list(values), GGUFValueType.ARRAY, GGUFValueType.INT32)


def numbers(values: Sequence[float]) -> GGUFValue:
    return GGUFValue(list(values), GGUFValueType.ARRAY, GGUFValueType.FLOAT32)


def flags(values: Sequence[bool]) -> GGUFValue:
    return GGUFValue(list(values), GGUFValueType.ARRAY, GGUFValueType.BOOL)


def texts(values: Sequence[str]) -> GGUFValue:
    return GGUFValue([value.encode() for value in values], GGUFValueType.ARRAY, GGUFValueType.STRING)
