"""Costs are measured, learned and saved, here on simulated machines."""

import json
import math

import numpy as np
import pytest

from eagle3_gguf import Engine
from eagle3_gguf.decoding.planning import saved_costs
from eagle3_gguf.decoding.planning.cost_curve import MAX_PASS, RESHAPE, CostCurve
from eagle3_gguf.decoding.planning.costs import CostModel, RangeCosts
from eagle3_gguf.decoding.planning.decisions import Round, choose_size
from eagle3_gguf.decoding.verify import Target
from tests.support.fixed_costs import CURVES
from tests.support.prompts import PROMPT
from tests.support.systems import LACKS_KERNELS

SIZES = range(1, MAX_PASS + 1)


@pytest.fixture(autouse=True)
def real_costs(monkeypatch, tmp_path):
    monkeypatch.setattr(saved_costs, "CostModel", CostModel)
    monkeypatch.setattr(saved_costs, "BUDGET_SECONDS", 0.7)
    monkeypatch.setenv("EAGLE3_GGUF_CACHE", str(tmp_path))


class Machine:
    """A simulated machine whose speed drifts, whose times are noisy, and which delays one pass in thirty."""

    def __init__(self, curve, seconds=0.005, seed=0, noise=0.05):
        self.curve, self.seconds, self.noise = curve, seconds, noise
        self.random = np.random.default_rng(seed)
        self.passes, self.last, self.spent = 0, 0, 0.0

    def run(self, size):
        self.passes += 1
        drift = 6 * self.noise * math.sin(self.passes / 90)
        delay = 3 if self.random.random() < self.noise / 1.5 else 1
        cost = self.curve(size) + 0.1 * (size != self.last)
        seconds = self.seconds * cost * delay * math.exp(drift + self.random.normal(0, self.noise))
        self.last, self.spent = size, self.spent + seconds
        return seconds


def share_of_best_rate(model, machine, rounds, context=100):
    """Lets the model choose, for drafts of mixed quality, and scores its last third by the true curve."""
    random, shares = np.random.default_rng(1), []
    for _ in range(rounds):
        scores = (random.choice([0.2, 0.6, 0.8, 0.97]) ** np.arange(1, 32)).tolist()
        size = 1 + choose_size(model.costs(context)._replace(reshape=0), scores, Round()).drafts
        model.time_pass(size, machine.run(size))
        rates = {n: (1 + sum(scores[: n - 1])) / machine.curve(n) for n in SIZES}
        shares.append(rates[size] / max(rates.values()))
    return np.mean(shares[-rounds // 3 :])


@pytest.mark.parametrize("curve", CURVES)
def test_start_up_finds_the_curve(curve):
    machine = Machine(CURVES[curve], seconds=0.001, noise=0)
    found = saved_costs.measure(machine.run, first_guess=0.002)
    sizes = (2, 3, 4, 5, 8, 12, 16, 32)
    assert [found.costs()[size] for size in sizes] == pytest.approx(list(map(CURVES[curve], sizes)), rel=0.1)
    assert 0.04 < found.costs()[RESHAPE] < 0.15


@pytest.mark.parametrize("curve", CURVES)
@pytest.mark.parametrize("seconds", [0.005, 0.07, 0.3, 5])
def test_start_up_takes_under_a_second_however_slow_the_model(curve, seconds):
    machine = Machine(CURVES[curve], seconds, noise=0)
    saved_costs.measure(machine.run, first_guess=1.1 * seconds)
    assert machine.spent < 1
    assert (machine.passes > 0) == (seconds < 1)


@pytest.mark.parametrize("curve", CURVES)
@pytest.mark.parametrize("seed", range(3))
def test_a_curve_is_learned_from_nothing_while_generating(curve, seed):
    assert share_of_best_rate(CostModel(), Machine(CURVES[curve], seed=seed), 600) > 0.95


@pytest.mark.parametrize(
    ("saved", "true"), [("flat", "steep"), ("flat", "linear"), ("linear", "ours"), ("steep", "ours")]
)
def test_a_wrong_curve_is_unlearned(saved, true):
    model = CostModel({0: RangeCosts(CostCurve([0.1, *map(CURVES[saved], SIZES)], [0.04] * 33))})
    assert share_of_best_rate(model, Machine(CURVES[true]), 600) > 0.95


def test_a_long_context_gets_its_own_curve_starting_from_plain_passes():
    model, short = CostModel(), Machine(CURVES["flat"])
    share_of_best_rate(model, short, 300)
    assert choose_size(model.costs(5000), [0.9], Round()).drafts == 0
    assert share_of_best_rate(model, Machine(CURVES["linear"], 0.02), 600, context=5000) > 0.95
    assert share_of_best_rate(model, short, 12) > 0.95


def test_draft_costs_are_learned_by_depth_in_plain_passes():
    model = CostModel()
    for _ in range(100):
        model.costs(100)
        model.time_pass(1, 0.01)
        model.time_draft(0, 0.003)
        model.time_draft(1, 0.001)
    costs = model.costs(100)
    assert [cost / costs.verify[1] for cost in costs.draft[:4]] == pytest.approx(
        [0.3, 0.1, 0.1, 0.1], rel=0.05
    )


def test_one_bad_timing_prices_out_neither_a_depth_nor_the_drafter():
    def prices_after(*timings, passes):
        model = CostModel()
        for number in range(passes):
            model.costs(100)
            model.time_pass(1, 0.01)
            for depth, seconds in enumerate(timings if number == 0 else ()):
                model.time_draft(depth, seconds)
        return model.costs(100).draft

    assert prices_after(0.001, 0.009, passes=100)[1] < 0.16
    assert prices_after(0.009, passes=100)[0] > 0.8 > 0.3 > prices_after(0.009, passes=5000)[0]


@pytest.fixture
def measurements(monkeypatch):
    """Gives a list with an entry for each pass that start-up times. No real clock is read."""
    sizes, time_pass = [], Target.time_pass
    monkeypatch.setattr(saved_costs, "BUDGET_SECONDS", math.inf)
    monkeypatch.setattr(Target, "time_pass", lambda self, size: sizes.append(size) or time_pass(self, size))
    return sizes


def test_costs_are_measured_once_for_each_setting_and_keep_what_is_learned(tiny, measurements, tmp_path):
    def measures(*models, **options):
        measurements.clear()
        with Engine(*models, **{"threads": 1} | options) as engine:
            engine.generate(PROMPT * 50, max_tokens=20)
        return bool(measurements)

    assert [measures(tiny.target, tiny.good), measures(tiny.target, tiny.good)] == [True, False]
    (saved,) = tmp_path.glob("costs/*")
    assert json.loads(saved.read_text()).keys() == {"0", "1"}
    assert measures(tiny.target)
    assert measures(tiny.target, tiny.good, threads=2)
    assert measures(tiny.target, tiny.good, stock_kernels=True) != LACKS_KERNELS  # which has no others
    assert not measures(tiny.target, tiny.random, chain=2)
    assert not measures(tiny.target, threads=3, no_draft=True)


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:40],
        lambda text: "[]",
        lambda text: "{}",
        lambda text: '{"0": null}',
        lambda text: text.replace(", 1.0,", ", NaN,"),
        lambda text: text.replace(", 1.0,", ", 0,"),
        lambda text: text.replace(", 1.0,", ","),
    ],
)
def test_a_damaged_file_is_measured_again(tiny, measurements, tmp_path, damage):
    Engine(tiny.target, threads=1).close()
    (saved,) = tmp_path.glob("costs/*")
    saved.write_text(damage(saved.read_text()))
    measurements.clear()
    Engine(tiny.target, threads=1).close()
    assert measurements
    assert json.loads(saved.read_text())["0"]["verify"][1] == 1


def test_a_cache_that_cannot_be_written_harms_nothing(tiny, plain, tmp_path, caplog):
    (tmp_path / "costs").write_text("in the way")
    options = {"temperature": 0, "max_tokens": 30}
    with Engine(tiny.target, tiny.good, threads=1) as engine:
        assert engine.generate(PROMPT, **options).tokens == plain.generate(PROMPT, **options).tokens
    assert not caplog.records


def test_a_size_just_below_a_step_in_the_cost_is_tried_and_then_priced_rightly():
    seconds, model = {1: 1.0, 2: 1.0, 3: 1.02, 4: 1.04, 5: 1.9}, CostModel()
    model.costs(0)
    for size in (1, 1, 2, 2, 5, 5, 3, 3, 1, 1, 3, 3):
        model.time_pass(size, seconds[size])
    model.catch_up()
    assert model.costs(0, may_insist=False).verify[4] < 1.15 < model.ranges[0].verify.costs()[4]
    for _ in range(2):
        model.time_pass(4, seconds[4])
    prices = model.costs(0, may_insist=False).verify
    assert prices[4] < 1.2 < 1.5 < prices[5]
