"""This module estimates the time of a target pass as a function of its size, with a Kalman filter.

The state is the logarithm of each size's time. The errors are correlated, because the whole machine speeds up
and slows down, and because similar sizes cost alike. So one timing informs every size, a busy moment does not
distort the curve, and the variance of a size grows while it goes unused.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_PASS = 32  # the largest pass that is modelled, in tokens
# No pass has size 0, so that index holds the extra time of a change of size, for which llama.cpp builds a new
# graph.
RESHAPE = 0
ROUGH_COSTS = (0.05, *(1 + 0.1 * more for more in range(MAX_PASS)))  # a dense model's, before any timing

_LOG_SIZES = np.log([1, *range(1, MAX_PASS + 1)])
_CORRELATION = np.exp(-np.abs(_LOG_SIZES - _LOG_SIZES[:, None]) / 2)
_CORRELATION[RESHAPE, 1:] = _CORRELATION[1:, RESHAPE] = 0
# These are standard deviations of logarithms, so 0.1 is about 10%. Each size's is relative to size 1.
_TYPICAL_DEVIATIONS = np.array([1.0, *np.sqrt(_LOG_SIZES[1:])])
_NOISE = 0.07  # the standard deviation of one timing


def _covariance(deviations: NDArray[Any], speed_deviation: float = 0.0) -> NDArray[Any]:
    covariance: NDArray[Any] = _CORRELATION * deviations * deviations[:, None] + speed_deviation**2
    return covariance


_DRIFT = _covariance(0.005 * _TYPICAL_DEVIATIONS, speed_deviation=0.02)  # the process noise of one pass
_RESET_COVARIANCE = _covariance(0.25 * _TYPICAL_DEVIATIONS)


class CostCurve:
    """The estimated time of each size of pass.

    `costs` are initial times relative to size 1, and `doubts` are the standard deviations of their
    logarithms. Without them, the curve starts from a rough guess.
    """

    def __init__(self, costs: Sequence[float] = (), doubts: Sequence[float] = ()) -> None:
        self._log_times = np.log(costs or ROUGH_COSTS)
        self._covariance = _covariance(np.array(doubts) if doubts else 0.6 * _TYPICAL_DEVIATIONS)
        self.seconds: float | None = None  # the time of size 1, once a pass has been timed

    def costs(self) -> list[float]:
        """Returns the estimated time of each size, relative to size 1."""
        costs: list[float] = np.exp(self._log_times - self._log_times[1]).tolist()
        return costs

    def deviations(self) -> list[float]:
        """Returns the standard deviation of the logarithm of each of `costs`."""
        covariance = self._covariance
        variances = covariance.diagonal() + covariance[1, 1] - 2 * covariance[1]
        deviations: list[float] = np.sqrt(np.maximum(variances, 0)).tolist()
        return deviations

    def prices(self) -> list[float]:
        """Returns optimistic estimates of `costs`, lowered in proportion to their standard deviations.

        Otherwise a size whose cost was overestimated would never be chosen, and so never be timed again.
        """
        variances = self._covariance.diagonal()
        discounts = 0.5 * np.sqrt(np.maximum(variances - variances[1:].min(), 0))
        discounts[RESHAPE] = 0
        prices: list[float] = np.exp(self._log_times - self._log_times[1] - discounts).tolist()
        return prices

    def for_another_context(self) -> "CostCurve":
        """Returns a copy with larger variances, as a first estimate for another context length."""
        return CostCurve(self.costs(), np.hypot(self.deviations(), 0.25 * _TYPICAL_DEVIATIONS).tolist())

    def pause(self) -> None:
        """Allows for a gap in the timings, after which the machine's speed may have changed."""
        self._covariance += 0.3**2

    def learn(self, size: int, seconds: float, reshaped: bool) -> None:
        """Updates the filter with one timing. `reshaped` says that the previous pass had another size."""
        log_times, covariance = self._log_times, self._covariance
        extra = math.exp(log_times[RESHAPE] - log_times[size]) if reshaped else 0.0
        residual, reshape_fraction = math.log(seconds / (1 + extra)) - log_times[size], extra / (1 + extra)
        if self.seconds is None:  # The first timing sets the scale.
            log_times += residual
            covariance += 1
            residual = 0.0
        covariance += _DRIFT
        # Other programs only ever add time. So a timing far below the estimate is trusted, and one far above
        # it is clipped.
        if reshaped and residual < -3 * math.sqrt(covariance[size, size] + _NOISE**2):
            covariance += _RESET_COVARIANCE
        cross_covariance = (1 - reshape_fraction) * covariance[size] + reshape_fraction * covariance[RESHAPE]
        variance = (
            (1 - reshape_fraction) * cross_covariance[size]
            + reshape_fraction * cross_covariance[RESHAPE]
            + _NOISE**2
        )
        log_times += cross_covariance * (min(residual, 2 * math.sqrt(variance)) / variance)
        covariance -= cross_covariance * (cross_covariance / variance)[:, None]
        self.seconds = math.exp(log_times[1])
