"""Times the target once for each model and device, and keeps what has been learned since."""

import hashlib
import json
import logging
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.files.inputs import parse_json_object, read_text
from eagle3_convert.files.outputs import atomic_output
from eagle3_gguf.config.limits import MAX_DEPTH
from eagle3_gguf.decoding.planning.cost_curve import MAX_PASS, CostCurve
from eagle3_gguf.decoding.planning.costs import CostModel, RangeCosts
from eagle3_gguf.decoding.verify import Target

BUDGET_SECONDS = 0.7
_FORMAT = 1
# The sizes that tell most come first, since a large model has time for only a few. The repeats show what a
# change of size costs.
_SMALL = (1, 4, 2, 8, 3, 5)
_ORDER = (*_SMALL, 16, *_SMALL, 32, 6, 9, 12, 1, 1, 4, 4, 2, 2, 3, 7, 24, 17)
_QUICK_SECONDS = 0.1  # beside a longer pass, setting up is too little to matter
_SAVE_SECONDS = 60
_LEAST_DOUBT = 0.04  # of a saved cost

logger = logging.getLogger(__name__)


def measure(run_pass: Callable[[int], float], first_guess: float) -> CostCurve:
    """`run_pass` gives the seconds for a pass of some size, and `first_guess` is at least those of size 1."""
    curve, left, last_size = CostCurve(), BUDGET_SECONDS, 0
    fastest: dict[int, float] = {}
    for size in _ORDER:
        # At worst, a pass takes as long as the same tokens would in smaller ones.
        at_most = min(
            (each * max(size / known, 1) for known, each in fastest.items()), default=first_guess * size
        )
        if size not in fastest and at_most < min(_QUICK_SECONDS, left / 2):
            left, last_size = left - run_pass(size), size  # the first of a size also sets up its buffers
        if at_most <= left:
            curve.learn(size, seconds := max(run_pass(size), 1e-9), reshaped=size != last_size)
            last_size = size
            fastest[size], left = min(seconds, fastest.get(size, math.inf)), left - seconds
    return curve


class SavedCosts:
    """A cost model and its file. One that can't be read or written costs a measurement, and nothing else."""

    def __init__(self, folder: Path, identity: str) -> None:
        digest = hashlib.sha256(f"{_FORMAT}\n{identity}".encode(errors="replace")).hexdigest()[:16]
        self.path = folder / f"{digest}.json"
        self.model = CostModel()
        self._saved_at = -math.inf

    def load_or_measure(self, target: Target) -> None:
        try:
            saved = parse_json_object(read_text(self.path), str(self.path))
            ranges = {int(index): _parse(costs) for index, costs in saved.items()}
        except (Eagle3Error, ValueError, TypeError, KeyError) as error:
            logger.debug("Measuring the cost of a pass, for want of a saved one: %s", error)
            ranges = {}
        self.model.ranges = ranges or {
            0: RangeCosts(measure(target.time_pass, target.context.first_pass_seconds))
        }

    def save(self) -> None:
        self._saved_at = time.monotonic()
        self.model.catch_up()
        saved = {
            index: {"verify": costs.verify.costs(), "doubts": costs.verify.doubts(), "draft": costs.draft}
            for index, costs in self.model.ranges.items()
        }
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_output(self.path) as partial:
                partial.write_text(json.dumps(saved), encoding="utf-8")
        except (Eagle3Error, OSError) as error:
            logger.debug("The costs are not saved: %s", error)

    def save_now_and_then(self) -> None:
        """For programs that never close their engine."""
        if time.monotonic() - self._saved_at > _SAVE_SECONDS:
            self.save()


def _parse(saved: dict[str, Any]) -> RangeCosts:
    verify, doubts, draft = saved["verify"], saved["doubts"], saved["draft"][:MAX_DEPTH]
    in_range = all(1e-6 < cost < 1000 for cost in verify + draft) and all(0 <= doubt < 10 for doubt in doubts)
    if not (in_range and len(verify) == len(doubts) == MAX_PASS + 1):
        raise ValueError("its numbers are out of range")
    doubts = [0.0 if size == 1 else max(doubt, _LEAST_DOUBT) for size, doubt in enumerate(doubts)]
    return RangeCosts(CostCurve(verify, doubts), draft)
