"""A drafter counts as faster only by a margin that is useful, and that noise does not explain."""

import numpy as np
import pytest
from scipy import stats

from eagle3_gguf.loading.speed_comparison import MIN_PROMPTS, SpeedComparison, t_quantile


def compared(ratios):
    default_speeds = [10.0 * number for number in range(1, len(ratios) + 1)]
    return SpeedComparison("it", list(np.multiply(ratios, default_speeds)), default_speeds)


@pytest.mark.parametrize(
    ("ratios", "outcome"),
    [
        ([1.2, 1.1, 1.3, 1.25, 1.15], "faster"),
        ([0.8, 0.9, 0.85, 0.8, 0.9], "slower"),
        ([1.02] * 24, "no clear difference"),
        ([1, 1, 1, 1, 1, 9], "no clear difference"),  # The default was held up once.
        ([1.6, 0.8, 1.5, 0.9, 1.3], "no clear difference"),
    ],
)
def test_the_outcome(ratios, outcome):
    assert compared(ratios).outcome == outcome


@pytest.mark.parametrize("prompts", [MIN_PROMPTS, 24])
def test_an_equal_drafter_seldom_wins_on_a_noisy_machine(prompts):
    trials = np.random.default_rng(0).lognormal(0, 0.2, (1000, prompts))
    assert 10 < sum(compared(ratios).outcome == "faster" for ratios in trials) < 40


def test_the_interval_is_students():
    for degrees in range(MIN_PROMPTS - 1, 30):
        assert t_quantile(degrees) == pytest.approx(stats.t.ppf(0.975, degrees), rel=0.003)
    report = compared([1.2, 1.1, 1.3, 1.25, 1.15]).as_json()
    assert report["speedup"] == pytest.approx(
        report["tokens_per_second"] / report["default_tokens_per_second"]
    )
