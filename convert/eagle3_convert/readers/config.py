"""Gives typed access to a config.json, with errors that name the setting."""

import json
from dataclasses import dataclass
from typing import Any

from eagle3_convert.errors import Eagle3Error

MAX_COUNT = (1 << 31) - 1
_FLOAT32_RANGE = (1e-37, 1e38)


@dataclass(frozen=True)
class CheckpointConfig:
    """The settings in a checkpoint's config.json, or in one section of it.

    Null counts as absent, because several trainers write every unset key.
    """

    values: dict[str, Any]
    origin: str  # how messages refer to the file

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def section(self, key: str) -> "CheckpointConfig":
        """Returns the nested object under `key`, which is empty if the key is absent."""
        values = self.get(key, {})
        if not isinstance(values, dict):
            raise self.invalid(key, "an object")
        return CheckpointConfig(values, self.origin)

    def overlaid(self, key: str) -> "CheckpointConfig":
        """Returns these settings, overridden by those of the nested object under `key`."""
        return self.with_values(self.section(key))

    def with_values(self, other: "CheckpointConfig") -> "CheckpointConfig":
        """Returns these settings, overridden by those of `other` that are not null."""
        inner = {name: value for name, value in other.values.items() if value is not None}
        return CheckpointConfig(self.values | inner, self.origin)

    def count(self, key: str, default: int | None = None) -> int:
        """Returns a positive integer. The setting is required unless there is a `default`."""
        value = self.get(key, default)
        if type(value) is not int or not 0 < value <= MAX_COUNT:
            raise self.invalid(key, f"a whole number from 1 to {MAX_COUNT}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        """Returns a positive number. The setting is required unless there is a `default`."""
        value = self.get(key, default)
        if type(value) not in (int, float) or not _FLOAT32_RANGE[0] < value < _FLOAT32_RANGE[1]:
            raise self.invalid(key, "a positive number that fits a 32-bit float")
        return float(value)

    def flag(self, key: str) -> bool:
        """Returns a boolean, which is False if the setting is absent."""
        value = self.get(key, False)
        if not isinstance(value, bool):
            raise self.invalid(key, "true or false")
        return value

    @property
    def architecture(self) -> str:
        """Returns the first class name in `architectures`, or an empty string."""
        names = self.get("architectures")
        return str(names[0]) if isinstance(names, list) and names else ""

    def describe(self, key: str) -> str:
        """Returns a clause for a message, which says what the file sets `key` to."""
        if self.get(key) is None:
            return f"{self.origin} has no {key}"
        return f"{self.origin} sets {key} to {json.dumps(self.get(key))[:100]}"

    def invalid(self, key: str, expected: str) -> Eagle3Error:
        """Returns the error for a setting that is malformed."""
        return Eagle3Error(f"{self.describe(key)}, but it must be {expected}. Correct that setting.")

    def unsupported(self, key: str, remedy: str) -> Eagle3Error:
        """Returns the error for a setting that is well formed but cannot be converted."""
        return Eagle3Error(
            f"{self.describe(key)}, which changes the arithmetic and is not supported. {remedy}"
        )
