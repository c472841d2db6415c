"""Turns what the drafters say into the chance of being accepted, and learns from what is."""

import math
from dataclasses import dataclass, replace
from operator import mul

Evidence = tuple[float, float, float]  # the first is always 1

_EDGE = 0.005  # probabilities nearer than this to 0 or 1 say no more


def log_odds(probability: float) -> float:
    probability = _EDGE if probability < _EDGE else 1 - _EDGE if probability > 1 - _EDGE else probability
    return math.log(probability / (1 - probability))


def _mostly(new: float, old: float) -> float:
    return 0.7 * new + 0.3 * old


@dataclass(frozen=True)
class Prior:
    weights: Evidence
    doubts: Evidence  # their variances
    drift: float  # of the first weight, for each outcome. It follows the text from easy to hard and back.


class Calibrator:
    """A logistic regression that learns one outcome at a time, and fastest where it is least sure."""

    def __init__(self, prior: Prior) -> None:
        self._prior = prior
        self._weights, self._doubts = prior.weights, prior.doubts

    def chance(self, evidence: Evidence) -> float:
        return 0.5 + 0.499 * math.tanh(0.5 * sum(map(mul, self._weights, evidence)))

    def learn(self, evidence: Evidence, chance: float, accepted: bool) -> None:
        (_, x, y), (a, b, c), (doubt_a, doubt_b, doubt_c) = evidence, self._weights, self._doubts
        pull_b, pull_c, slope = doubt_b * x, doubt_c * y, chance * (1 - chance)
        damping = 1 + slope * (doubt_a + pull_b * x + pull_c * y)
        step, shrink = (accepted - chance) / damping, slope / damping
        self._weights = (a + doubt_a * step, b + pull_b * step, c + pull_c * step)
        self._doubts = (
            min(doubt_a - shrink * doubt_a**2 + self._prior.drift, self._prior.doubts[0]),
            doubt_b - shrink * pull_b**2,
            doubt_c - shrink * pull_c**2,
        )

    def for_new_text(self) -> "Calibrator":
        """What this text taught, drawn a little towards what it began with, and unsure again."""
        a, b, c = (
            _mostly(last, first) for first, last in zip(self._prior.weights, self._weights, strict=True)
        )
        return Calibrator(replace(self._prior, weights=(a, b, c)))


# The lookup alone: the logarithm of the match's length, and whether different tokens have followed it.
_LOOKUP = Prior((-0.6, 1.1, -1.4), (0.3, 0.05, 0.1), 0.01)
# The lookup's token, once the drafter has spoken: the log-odds that each of them gives it.
_BOTH = Prior((1.0, 1.0, 0.4), (0.3, 0.02, 0.02), 0.005)
# A drafted token, if no likelier sibling is accepted: its log-odds among the rest, and whether it is deep.
_DRAFTER = Prior((-0.3, 1.0, 0.0), (0.6, 0.05, 0.1), 0.01)


@dataclass
class Confidence:
    """For one sequence."""

    lookup: Calibrator
    both: Calibrator
    drafter: Calibrator
    outlook: float = 0.45  # the usual chance of the drafter's best guess, before it has made it
    first_outlook: float = outlook
    best_guesses: int = 0

    @classmethod
    def untrained(cls) -> "Confidence":
        return cls(Calibrator(_LOOKUP), Calibrator(_BOTH), Calibrator(_DRAFTER))

    def note_best_guess(self, chance: float) -> None:
        self.best_guesses += 1
        self.outlook += (chance - self.outlook) / min(self.best_guesses + 4, 10)

    def for_new_text(self) -> "Confidence":
        outlook = _mostly(self.outlook, self.first_outlook)
        if not self.best_guesses:  # answers too short for a probe must not keep the drafter out for good
            outlook += 0.03 * (Confidence.outlook - outlook)
        lookup, both, drafter = (odds.for_new_text() for odds in (self.lookup, self.both, self.drafter))
        return Confidence(lookup, both, drafter, outlook, outlook)
