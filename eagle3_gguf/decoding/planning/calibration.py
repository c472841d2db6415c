"""This module turns the drafters' raw scores into acceptance probabilities, and learns from the outcomes."""

import math
from dataclasses import dataclass, field, replace
from operator import mul

Evidence = tuple[float, float, float]  # the regression's inputs, of which the first is always 1

_PROBABILITY_CLIP = 0.005  # Probabilities nearer than this to 0 or 1 carry no more information.


def log_odds(probability: float) -> float:
    if probability < _PROBABILITY_CLIP:
        probability = _PROBABILITY_CLIP
    elif probability > 1 - _PROBABILITY_CLIP:
        probability = 1 - _PROBABILITY_CLIP
    return math.log(probability / (1 - probability))


def _blend(new: float, old: float) -> float:
    return 0.7 * new + 0.3 * old


@dataclass(frozen=True)
class Prior:
    """The starting point of a `Calibrator`."""

    weights: Evidence
    doubts: Evidence  # the variances of the weights
    # The variance that each outcome adds to the intercept, so that it tracks easy and hard passages.
    drift: float


class Calibrator:
    """An online logistic regression. It updates fastest the weights whose variance is largest."""

    def __init__(self, prior: Prior) -> None:
        self._prior = prior
        self._weights, self._variances = prior.weights, prior.doubts

    def chance(self, evidence: Evidence) -> float:
        """Returns the probability that a token with this evidence is accepted."""
        return 0.5 + 0.499 * math.tanh(0.5 * sum(map(mul, self._weights, evidence)))

    def learn(self, evidence: Evidence, chance: float, accepted: bool) -> None:
        """Updates the weights with one outcome. `chance` is the probability that was predicted for it."""
        (_, x, y), (a, b, c), (variance_a, variance_b, variance_c) = evidence, self._weights, self._variances
        gain_b, gain_c, slope = variance_b * x, variance_c * y, chance * (1 - chance)
        damping = 1 + slope * (variance_a + gain_b * x + gain_c * y)
        step, shrink = (accepted - chance) / damping, slope / damping
        self._weights = (a + variance_a * step, b + gain_b * step, c + gain_c * step)
        self._variances = (
            min(variance_a - shrink * variance_a**2 + self._prior.drift, self._prior.doubts[0]),
            variance_b - shrink * gain_b**2,
            variance_c - shrink * gain_c**2,
        )

    def for_new_text(self) -> "Calibrator":
        """Returns a calibrator for the next sequence.

        Its weights are those learned here, moved a little towards the prior, and its variances are reset.
        """
        a, b, c = map(_blend, self._weights, self._prior.weights)
        return Calibrator(replace(self._prior, weights=(a, b, c)))


# This prior is for the lookup's token alone. Its inputs are the logarithm of the match's length, and whether
# different tokens have followed the match.
_LOOKUP = Prior((-0.6, 1.1, -1.4), (0.3, 0.05, 0.1), 0.01)
# This one is for the lookup's token once the drafter has run. Its inputs are the log-odds from each.
_BOTH = Prior((1.0, 1.0, 0.4), (0.3, 0.02, 0.02), 0.005)
# This one is for a drafted token, given that no likelier sibling is accepted. Its inputs are its log-odds
# among the remaining tokens, and whether it lies deeper than the root's children.
_DRAFTER = Prior((-0.3, 1.0, 0.0), (0.6, 0.05, 0.1), 0.01)
# This one is for a token that spells text which a grammar forces. Its inputs are whether more such text
# follows the token, and whether the lookup guesses it too.
_FORCED = Prior((0.0, 2.5, 2.0), (1.0, 1.0, 1.0), 0.01)


@dataclass
class Confidence:
    """One sequence's calibrators, and the acceptance that is expected of its drafter."""

    lookup: Calibrator
    both: Calibrator
    drafter: Calibrator
    outlook: float = 0.45  # the expected acceptance of the drafter's best guess, before it has run
    first_outlook: float = outlook  # the value of `outlook` when the sequence began
    best_guesses: int = 0  # how many guesses have updated `outlook`
    forced: Calibrator = field(default_factory=lambda: Calibrator(_FORCED))

    @classmethod
    def untrained(cls) -> "Confidence":
        return cls(Calibrator(_LOOKUP), Calibrator(_BOTH), Calibrator(_DRAFTER))

    def note_best_guess(self, chance: float) -> None:
        """Updates the expected acceptance, a moving average, with the probability of one best guess."""
        self.best_guesses += 1
        self.outlook += (chance - self.outlook) / min(self.best_guesses + 4, 10)

    def for_new_text(self) -> "Confidence":
        """Returns the state that the next sequence starts from."""
        expected = _blend(self.outlook, self.first_outlook)
        if not self.best_guesses:  # Answers too short for a probe must not keep the drafter unused for good.
            expected += 0.03 * (Confidence.outlook - expected)
        lookup, both, drafter, forced = (
            calibrator.for_new_text() for calibrator in (self.lookup, self.both, self.drafter, self.forced)
        )
        return Confidence(lookup, both, drafter, expected, expected, forced=forced)
