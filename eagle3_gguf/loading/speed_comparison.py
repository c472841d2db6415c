"""Decides whether a drafter is faster than the default by more than the noise of the timings."""

import math
from dataclasses import dataclass
from statistics import NormalDist, fmean, geometric_mean, stdev
from typing import Any, Literal

MIN_PROMPTS = 5
MIN_GAIN = 1.03  # A smaller gain can appear on every prompt just from loading the same model again.
_CONFIDENCE = 0.95

Outcome = Literal["faster", "slower", "no clear difference"]


def t_quantile(degrees: int) -> float:
    """Returns the half-width of Student's confidence interval, in standard errors.

    This is the Cornish-Fisher expansion, which is within 0.3% from four degrees of freedom on.
    """
    z = NormalDist().inv_cdf((1 + _CONFIDENCE) / 2)
    terms = (
        z,
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
    )
    return sum(term / degrees**power for power, term in enumerate(terms))


@dataclass(frozen=True)
class SpeedComparison:
    """The tokens a second of a drafter and of the default, on the same `MIN_PROMPTS` or more prompts.

    A prompt's two answers are timed back to back, so their ratio cancels the prompt's difficulty and slow
    drift in the machine. The noise that remains shows as the spread of those ratios.
    """

    default: str  # the words that name the default in a message
    speeds: list[float]
    default_speeds: list[float]

    @property
    def _log_ratios(self) -> list[float]:
        return [math.log(ours / other) for ours, other in zip(self.speeds, self.default_speeds, strict=True)]

    @property
    def speedup(self) -> float:
        """The geometric mean of the prompts' ratios."""
        return math.exp(fmean(self._log_ratios))

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% confidence interval of `speedup`."""
        count = len(self.speeds)
        margin = math.exp(t_quantile(count - 1) * stdev(self._log_ratios) / math.sqrt(count))
        return self.speedup / margin, self.speedup * margin

    @property
    def outcome(self) -> Outcome:
        """A difference counts if it is at least `MIN_GAIN`, and the whole interval is on its side of 1."""
        low, high = self.interval
        if self.speedup >= MIN_GAIN and low > 1:
            return "faster"
        return "slower" if self.speedup <= 1 / MIN_GAIN and high < 1 else "no clear difference"

    def as_json(self) -> dict[str, Any]:
        return {
            "default": self.default,
            "outcome": self.outcome,
            "speedup": self.speedup,
            "interval": list(self.interval),
            "prompts": len(self.speeds),
            "tokens_per_second": geometric_mean(self.speeds),
            "default_tokens_per_second": geometric_mean(self.default_speeds),
        }


def describe_figures(comparison: dict[str, Any]) -> str:
    """Formats the figures behind an outcome, from the object that `SpeedComparison.as_json` returns."""
    low, high = comparison["interval"]
    return (
        f"{comparison['tokens_per_second']:.1f} tokens a second against "
        f"{comparison['default_tokens_per_second']:.1f} on {comparison['prompts']} prompts; "
        f"{_CONFIDENCE:.0%} interval {low:.2f}x to {high:.2f}x"
    )
