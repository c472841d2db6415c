"""The calibrators learn how often drafts are accepted."""

import numpy as np
import pytest
from scipy.special import expit

from eagle3_gguf.decoding.planning.calibration import Confidence, log_odds
from eagle3_gguf.decoding.planning.candidates import Candidates


@pytest.mark.parametrize(("shift", "slope"), [(0, 1), (-2, 0.5), (1.5, 1.3), (-6, 0)])
def test_scores_come_to_match_what_is_accepted(shift, slope):
    random, confidence, errors = np.random.default_rng(0), Confidence.untrained(), []
    for probability in random.uniform(0.1, 0.95, 800):
        truth = expit(shift + slope * log_odds(probability))
        candidates = Candidates(0, None, confidence, max_depth=1)
        candidates.add_guesses([[(1, probability)]])
        candidates.learn([1 if random.random() < truth else 2])
        errors.append(abs(candidates.tree.scores[1] - truth))
    assert np.mean(errors[200:]) < 0.07


# These span the inputs that each calibrator is given.
EVIDENCE = {
    "lookup": [(1.0, np.log(length), rivals) for length in (1, 2, 6, 32) for rivals in (1.0, 0.0)],
    "both": [
        (1.0, log_odds(lookup), log_odds(drafter))
        for lookup in (0.2, 0.5, 0.9)
        for drafter in (0.05, 0.4, 0.9)
    ],
    "drafter": [(1.0, log_odds(chance), deep) for chance in (0.05, 0.3, 0.6, 0.9) for deep in (1.0, 0.0)],
}


@pytest.mark.parametrize("weights", [(-2.0, 0.4, 0.5), (1.5, 0.3, -0.5), (0.0, 0.0, 0.0)], ids=str)
@pytest.mark.parametrize("name", EVIDENCE)
def test_from_its_prior_each_calibrator_converges_to_the_true_acceptance_rates(name, weights):
    """This shows that the priors' exact values affect only the first rounds."""
    random, calibrator, inputs = (
        np.random.default_rng(0),
        getattr(Confidence.untrained(), name),
        EVIDENCE[name],
    )
    rates, estimates = expit(np.dot(inputs, weights)), []
    for case in random.integers(len(inputs), size=8000):
        estimates.append(chances := [calibrator.chance(each) for each in inputs])
        calibrator.learn(inputs[case], chances[case], bool(random.random() < rates[case]))
    assert np.abs(estimates[0] - rates).max() > 0.25  # the prior is far from this truth
    # A calibrator keeps following the text, so it is its mean that settles.
    assert np.abs(np.mean(estimates[4000:], axis=0) - rates).max() < 0.05


def test_short_answers_do_not_keep_a_drafter_out_for_good():
    confidence = Confidence.untrained()
    confidence.outlook = confidence.first_outlook = 0.0
    for _ in range(40):
        confidence = confidence.for_new_text()
    assert confidence.outlook > 0.3
