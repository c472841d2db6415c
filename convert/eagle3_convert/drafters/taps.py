"""Which of the target's layers feed a drafter. A tap is a layer's input, and N is the last layer's output."""

from dataclasses import dataclass
from typing import Any

MAX_TAPS = 16


@dataclass(frozen=True)
class Taps:
    layers: tuple[int, ...]  # none, if they follow from a target that is not known
    rule: str


GIVEN_RULE = "given with --taps"


def usual_taps(target_layers: int) -> tuple[int, ...]:
    return 2, target_layers // 2, target_layers - 3


def are_taps(ids: Any) -> bool:
    return isinstance(ids, list | tuple) and 0 < len(ids) <= MAX_TAPS and all(type(id) is int for id in ids)
