"""Where sequences share passes that arithmetic already fills, only near-certain drafts are verified."""

import numpy as np
import pytest

from eagle3_gguf import Engine
from eagle3_gguf.decoding.planning.costs import CostModel
from eagle3_gguf.decoding.planning.decisions import Round, at_least_arithmetic, choose_size
from tests.support.crowds import assert_as_alone, finish, start, text_of
from tests.support.fixed_costs import FixedCosts, costs_of
from tests.support.generation import watch_plans


def test_an_optimistic_curve_does_not_make_four_sequences_slower_than_plain_decoding():
    real, believed, random = costs_of("ours"), costs_of("stepped"), np.random.default_rng(0)

    def speed_up(costs):
        tokens = seconds = 0.0
        for _ in range(200):
            scores = sorted(random.random(12), reverse=True)
            drafts = choose_size(costs, scores, Round(4, 4)).drafts
            tokens, seconds = tokens + 4 + sum(scores[:drafts]), seconds + real.verify[4 + drafts]
        return tokens / seconds / (4 / real.verify[4])

    believed = believed._replace(verify=[*real.verify[:5], *believed.verify[5:]])
    assert speed_up(believed) < 0.9
    assert speed_up(at_least_arithmetic(believed, 0.27)) >= 0.99


def test_cheap_arithmetic_changes_no_cost():
    assert at_least_arithmetic(costs_of("flat"), 0.003) == costs_of("flat")


def test_a_rows_cost_comes_from_large_prefills_and_ignores_one_slow_pass():
    costs = CostModel()
    costs.costs(0)
    costs.time_pass(1, 0.1)
    costs.time_prefill(3, 5.0)
    assert costs.row_cost == 0
    for seconds in (1.28, 9.0):
        costs.time_prefill(64, seconds)
    assert costs.row_cost == pytest.approx(1.2 * 0.02 / costs.plain_seconds)


@pytest.mark.parametrize(("row", "drafts"), [(0.6, False), (0.004, True)])
def test_the_drafter_rests_beside_prefill_unless_arithmetic_is_cheap(tiny, plain, monkeypatch, row, drafts):
    monkeypatch.setattr(FixedCosts, "row_cost", row)
    with Engine(tiny.target, tiny.good, ctx_size=700, threads=1, parallel=2, no_lookup=True) as engine:
        running, long = start(engine, text_of(0, 9), 60), start(engine, text_of(1, 600))
        for _ in range(3):
            engine.advance([running])
        plans = watch_plans(monkeypatch)
        while not long.has_output:
            engine.advance([running, long])
        assert any(plan.first_guess is not None for plan in plans) == drafts
        finish(engine, [running, long])
    assert_as_alone([running, long], plain)
