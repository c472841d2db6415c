"""Describes which of the target's layers feed a drafter.

A tap is the index of a layer whose input hidden state the drafter reads. In a target with N layers, tap N is
the last layer's output.
"""

from dataclasses import dataclass
from typing import Any

MAX_TAPS = 16


@dataclass(frozen=True)
class Taps:
    """A drafter's taps, and how they were determined."""

    layers: tuple[int, ...]  # empty if they depend on a target that is not known
    rule: str  # the reason for these taps, in words for the user


GIVEN_RULE = "given with --taps"


def usual_taps(target_layers: int) -> tuple[int, ...]:
    """Returns the taps that EAGLE-3's trainers use by default."""
    return 2, target_layers // 2, target_layers - 3


def are_taps(ids: Any) -> bool:
    """Tells whether a value from a file is a list of 1 to `MAX_TAPS` integers."""
    return isinstance(ids, list | tuple) and 0 < len(ids) <= MAX_TAPS and all(type(id) is int for id in ids)
