"""The planner makes the best decisions that synthetic costs allow."""

from itertools import combinations

import numpy as np
import pytest

from eagle3_gguf.config.limits import MAX_DEPTH
from eagle3_gguf.decoding.planning.cost_curve import MAX_PASS
from eagle3_gguf.decoding.planning.decisions import Round, choose_size, padding_for, pays_to_deepen
from eagle3_gguf.drafters.tree import ROOT
from tests.support.fixed_costs import CURVES, costs_of
from tests.support.trees import random_tree


def grown(costs, chances):
    """Returns the depth, size and rate for a drafter whose ranked guesses have these probabilities."""
    scores, frontier, depth = [], [1.0], 0
    while True:
        count, rate = choose_size(costs, scores, Round(depth=depth))
        hoped = [score * chances[0] for score in frontier]
        if not pays_to_deepen(costs, scores, Round(depth=depth), rate, hoped, chances[0]):
            return depth, count + 1, rate
        children = sorted((score * chance for score in frontier for chance in chances), reverse=True)
        scores, frontier, depth = sorted(scores + children, reverse=True), children[:4], depth + 1


FAIR, GOOD, WRONG = (0.45, 0.15, 0.06), (0.85, 0.07), (0.02, 0.01)


def test_a_flat_curve_gets_large_trees():
    depth, size, rate = grown(costs_of("flat", draft=0.03), FAIR)
    assert depth >= 3
    assert size >= 16
    assert rate > 1.8


def test_a_linear_curve_drafts_only_what_is_likely():
    assert grown(costs_of("linear"), FAIR) == (0, 1, 1)
    depth, size, rate = grown(costs_of("linear"), GOOD)
    assert 2 <= size <= 3
    assert depth == size - 1
    assert rate > 1.1


def test_a_stepped_curve_fills_its_step():
    assert grown(costs_of("stepped"), FAIR)[1] == grown(costs_of("stepped"), GOOD)[1] == 8


def test_a_step_is_crossed_even_where_one_depth_would_not_pay_for_it():
    costs = costs_of("flat")._replace(verify=[0, 1] + [1.9] * 7)
    assert choose_size(costs, [0.85], Round(depth=1)).drafts == 0
    assert grown(costs, (0.85,))[1] == 8


def test_a_steep_curve_decodes_plainly_unless_a_draft_is_all_but_certain():
    assert grown(costs_of("steep"), GOOD) == (0, 1, 1)
    assert choose_size(costs_of("steep"), [0.995**depth for depth in range(1, 32)], Round()).drafts >= 8


@pytest.mark.parametrize("curve", CURVES)
def test_a_wrong_or_slow_drafter_is_not_asked(curve):
    assert grown(costs_of(curve), WRONG) == grown(costs_of(curve, draft=0.9), GOOD) == (0, 1, 1)


@pytest.mark.parametrize("curve", CURVES)
def test_no_drafter_is_expected_to_be_slower_than_plain_decoding(curve):
    for first in np.linspace(0.01, 0.99, 40):
        for draft in (0.0, 0.05, 0.3):
            depth, size, rate = grown(costs_of(curve, draft), (first, first * (1 - first) / 2))
            assert rate >= 1
            assert depth <= MAX_DEPTH
            assert size <= MAX_PASS


@pytest.mark.parametrize("curve", CURVES)
@pytest.mark.parametrize("seed", range(10))
def test_the_choice_is_the_best_of_all_subtrees(curve, seed):
    random = np.random.default_rng(seed)
    tree, costs = random_tree(random, 0, 10), costs_of(curve, reshape=0.1, last_size=seed % 5)
    round = Round(roots=1 + seed % 2, fixed=2, depth=2)

    def rate(nodes):
        size = round.fixed + len(nodes)
        time = 0.1 + costs.verify[size] + 0.1 * (size != costs.last_size)
        return (round.roots + sum(tree.scores[node] for node in nodes)) / time

    subsets = (nodes for count in range(10) for nodes in combinations(range(1, 10), count))
    best = max(
        (nodes for nodes in subsets if all(tree.parents[n] in (ROOT, *nodes) for n in nodes)), key=rate
    )
    ranked = tree.best_first(leaves=10)
    choice = choose_size(costs, [tree.scores[node] for node in ranked], round)
    assert sorted(ranked[: choice.drafts]) == list(best)
    assert choice.rate == pytest.approx(rate(best))


def test_a_pass_that_is_already_full_gets_no_drafts():
    for fixed in (MAX_PASS, MAX_PASS + 5):
        assert choose_size(costs_of("flat"), [0.9], Round(fixed, fixed)).drafts == 0


def test_a_pass_is_padded_to_the_last_size_only_where_that_is_nearly_free():
    assert [padding_for(costs_of("flat", reshape=0.1, last_size=16), size) for size in (2, 9, 16, 20)] == [
        0,
        7,
        0,
        0,
    ]
    assert padding_for(costs_of("ours", reshape=0.1, last_size=4), 3) == 0
    assert padding_for(costs_of("stepped", last_size=8), 3) == 0  # a new graph costs nothing there
