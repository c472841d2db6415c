"""Short ways to spell GGUF metadata values."""

from collections.abc import Sequence

from gguf import GGUFValue, GGUFValueType


def count(value: int) -> GGUFValue:
    return GGUFValue(value, GGUFValueType.UINT32)


def number(value: float) -> GGUFValue:
    return GGUFValue(value, GGUFValueType.FLOAT32)


def flag(value: bool) -> GGUFValue:
    return GGUFValue(value, GGUFValueType.BOOL)


def text(value: str) -> GGUFValue:
    return GGUFValue(value.encode(errors="replace"), GGUFValueType.STRING)


def integers(values: Sequence[int]) -> GGUFValue:
    return GGUFValue(list(values), GGUFValueType.ARRAY, GGUFValueType.INT32)


def numbers(values: Sequence[float]) -> GGUFValue:
    return GGUFValue(list(values), GGUFValueType.ARRAY, GGUFValueType.FLOAT32)


def flags(values: Sequence[bool]) -> GGUFValue:
    return GGUFValue(list(values), GGUFValueType.ARRAY, GGUFValueType.BOOL)


def texts(values: Sequence[str]) -> GGUFValue:
    return GGUFValue([value.encode() for value in values], GGUFValueType.ARRAY, GGUFValueType.STRING)
