"""This module times the target once for each model and device, and saves what has been learned since."""

import hashlib
import json
import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.files.inputs import parse_json_object, read_text
from eagle3_convert.files.outputs import atomic_output
from eagle3_convert.files.text import valid_text
from eagle3_gguf.config.limits import MAX_DEPTH
from eagle3_gguf.decoding.planning.cost_curve import MAX_PASS, CostCurve
from eagle3_gguf.decoding.planning.costs import ENOUGH_TIMINGS, CostModel, RangeCosts

BUDGET_SECONDS = 0.7
_FORMAT = 1
# The most informative sizes come first, since a large model has time for only a few. The repeats show what a
# change of size costs.
_SMALL_SIZES = (1, 4, 2, 8, 3, 5)
_MEASURING_ORDER = (*_SMALL_SIZES, 16, *_SMALL_SIZES, 32, 6, 9, 12, 1, 1, 4, 4, 2, 2, 3, 7, 24, 17)
_QUICK_SECONDS = 0.1  # In a longer pass than this, the time to set up buffers is negligible.
_SAVE_SECONDS = 60
_MIN_DEVIATION = 0.04  # the smallest standard deviation that a loaded cost is given

logger = logging.getLogger(__name__)


class _TimedContext(Protocol):
    """A context that has timed its first pass."""

    @property
    def first_pass_seconds(self) -> float: ...


class _TimedTarget(Protocol):
    """The part of the decoder's `Target` that measuring needs."""

    @property
    def context(self) -> _TimedContext: ...

    def time_pass(self, size: int) -> float:
        """Runs a pass over `size` tokens, and returns its time in seconds."""


def measure(
    run_pass: Callable[[int], float], first_guess: float, expected: Sequence[float] = ()
) -> CostCurve:
    """Times passes of several sizes within `BUDGET_SECONDS`, and returns their curve.

    `run_pass` runs a pass of some size and returns its seconds. `first_guess` is an upper bound on the
    seconds of size 1. `expected` holds the costs that the curve starts from.
    """
    curve, seconds_left, last_size = CostCurve(expected), BUDGET_SECONDS, 0
    fastest: dict[int, float] = {}
    for size in _MEASURING_ORDER:
        # At worst, a pass takes as long as the same tokens would in smaller ones.
        at_most = min(
            (each * max(size / known, 1) for known, each in fastest.items()), default=first_guess * size
        )
        if size not in fastest and at_most < min(_QUICK_SECONDS, seconds_left / 2):
            # The first pass of a size also sets up its buffers, so its time is not learned.
            seconds_left, last_size = seconds_left - run_pass(size), size
        if at_most <= seconds_left:
            curve.learn(size, seconds := max(run_pass(size), 1e-9), reshaped=size != last_size)
            last_size = size
            fastest[size], seconds_left = min(seconds, fastest.get(size, math.inf)), seconds_left - seconds
    return curve


class SavedCosts:
    """A cost model and the file that it is saved in.

    `identity` describes the model and the hardware. If the file cannot be read or written, the only
    consequence is another measurement.
    """

    def __init__(self, folder: Path, identity: str) -> None:
        digest = hashlib.sha256(valid_text(f"{_FORMAT}\n{identity}").encode()).hexdigest()[:16]
        self.path = folder / f"{digest}.json"
        self.model = CostModel()
        self._saved_at = -math.inf

    def load_or_measure(self, target: _TimedTarget, expected: Sequence[float] = ()) -> None:
        try:
            saved = parse_json_object(read_text(self.path), str(self.path))
            ranges = {int(index): _parse(costs) for index, costs in saved.items()}
        except (Eagle3Error, ValueError, TypeError, KeyError) as error:
            logger.debug("Measuring the cost of a pass, because no saved cost could be read: %s", error)
            ranges = {}
        self.model.ranges = ranges or {
            0: RangeCosts(measure(target.time_pass, target.context.first_pass_seconds, expected))
        }

    def save(self) -> None:
        self._saved_at = time.monotonic()
        self.model.catch_up()
        saved = {
            index: {
                "verify": costs.verify.costs(),
                "doubts": costs.verify.deviations(),
                "draft": costs.draft,
                "timed": [size for size, count in costs.timings.items() if count >= ENOUGH_TIMINGS],
            }
            for index, costs in self.model.ranges.items()
        }
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_output(self.path) as partial:
                partial.write_text(json.dumps(saved), encoding="utf-8")
        except (Eagle3Error, OSError) as error:
            logger.debug("The costs are not saved: %s", error)

    def save_now_and_then(self) -> None:
        """Saves at most once a minute, for the sake of programs that never close their engine."""
        if time.monotonic() - self._saved_at > _SAVE_SECONDS:
            self.save()


def _parse(saved: dict[str, Any]) -> RangeCosts:
    verify, deviations, draft = saved["verify"], saved["doubts"], saved["draft"][:MAX_DEPTH]
    in_range = all(1e-6 < cost < 1000 for cost in verify + draft) and all(
        0 <= deviation < 10 for deviation in deviations
    )
    if not (in_range and len(verify) == len(deviations) == MAX_PASS + 1):
        raise ValueError("its numbers are out of range")
    deviations = [
        0.0 if size == 1 else max(deviation, _MIN_DEVIATION) for size, deviation in enumerate(deviations)
    ]
    timings = Counter(dict.fromkeys(saved.get("timed", ()), ENOUGH_TIMINGS))
    return RangeCosts(CostCurve(verify, deviations), draft, timings=timings)
