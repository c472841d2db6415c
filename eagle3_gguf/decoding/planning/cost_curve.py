"""The time of a pass by its size, tracked by a Kalman filter.

The state is the logarithm of each size's time. Their errors are tied together: the whole machine speeds up
and slows down, and sizes close to each other cost alike. So one timing informs every size, a busy moment
bends no curve, and what is known of a size fades while it goes unused.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_PASS = 32  # tokens
RESHAPE = 0  # the index of what a change of size adds, for which llama.cpp builds a new graph

_LOG_SIZES = np.log([1, *range(1, MAX_PASS + 1)])
_LIKENESS = np.exp(-np.abs(_LOG_SIZES - _LOG_SIZES[:, None]) / 2)
_LIKENESS[RESHAPE, 1:] = _LIKENESS[1:, RESHAPE] = 0
# Doubts are standard deviations of logarithms, so 0.1 is about 10%. A size's is relative to size 1.
_USUAL_DOUBTS = np.array([1.0, *np.sqrt(_LOG_SIZES[1:])])
_NOISE = 0.07  # of one timing


def _covariance(doubts: NDArray[Any], of_speed: float = 0.0) -> NDArray[Any]:
    covariance: NDArray[Any] = _LIKENESS * doubts * doubts[:, None] + of_speed**2
    return covariance


_DRIFT = _covariance(0.005 * _USUAL_DOUBTS, of_speed=0.02)  # in one pass
_UPSET = _covariance(0.25 * _USUAL_DOUBTS)


class CostCurve:
    """`costs` are relative to size 1. With none, a guess."""

    def __init__(self, costs: Sequence[float] = (), doubts: Sequence[float] = ()) -> None:
        self._logs = np.log(costs or [0.05, *(1 + 0.1 * more for more in range(MAX_PASS))])
        self._covariance = _covariance(np.array(doubts) if doubts else 0.6 * _USUAL_DOUBTS)
        self.seconds: float | None = None  # of size 1, once a pass has been timed

    def costs(self) -> list[float]:
        costs: list[float] = np.exp(self._logs - self._logs[1]).tolist()
        return costs

    def doubts(self) -> list[float]:
        covariance = self._covariance
        variances = covariance.diagonal() + covariance[1, 1] - 2 * covariance[1]
        doubts: list[float] = np.sqrt(np.maximum(variances, 0)).tolist()
        return doubts

    def prices(self) -> list[float]:
        """Doubt lowers a price, or one set too high would never be timed again."""
        variances = self._covariance.diagonal()
        discounts = 0.5 * np.sqrt(np.maximum(variances - variances[1:].min(), 0))
        discounts[RESHAPE] = 0
        prices: list[float] = np.exp(self._logs - self._logs[1] - discounts).tolist()
        return prices

    def for_another_context(self) -> "CostCurve":
        return CostCurve(self.costs(), np.hypot(self.doubts(), 0.25 * _USUAL_DOUBTS).tolist())

    def pause(self) -> None:
        """The machine's speed may be anything by the next pass."""
        self._covariance += 0.3**2

    def learn(self, size: int, seconds: float, reshaped: bool) -> None:
        logs, covariance = self._logs, self._covariance
        extra = math.exp(logs[RESHAPE] - logs[size]) if reshaped else 0.0
        surprise, share = math.log(seconds / (1 + extra)) - logs[size], extra / (1 + extra)
        if self.seconds is None:  # the first sets the scale
            logs += surprise
            covariance += 1
            surprise = 0.0
        covariance += _DRIFT
        # Other programs only ever add time. So far too little is believed, and far too much is not.
        if reshaped and surprise < -3 * math.sqrt(covariance[size, size] + _NOISE**2):
            covariance += _UPSET
        pull = (1 - share) * covariance[size] + share * covariance[RESHAPE]
        variance = (1 - share) * pull[size] + share * pull[RESHAPE] + _NOISE**2
        logs += pull * (min(surprise, 2 * math.sqrt(variance)) / variance)
        covariance -= pull * (pull / variance)[:, None]
        self.seconds = math.exp(logs[1])
