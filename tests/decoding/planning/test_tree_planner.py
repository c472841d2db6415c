"""The planner sizes real rounds under fixed costs, and backs off from a failing drafter."""

from collections import Counter
from contextlib import ExitStack
from itertools import count

import numpy as np
import pytest

from eagle3_gguf import Engine
from eagle3_gguf.config.limits import OWN_GRAPH
from eagle3_gguf.drafters.eagle3.context import Eagle3Context
from eagle3_gguf.drafters.eagle3.graph import Eagle3GraphContext
from eagle3_gguf.llama.context import Context
from tests.support.decoders import build_tree_decoder, open_models
from tests.support.fixed_costs import CURVES, FixedCosts
from tests.support.generation import greedy, greedy_sequence, watch_plans
from tests.support.prompts import PROMPT


@pytest.mark.parametrize("curve", CURVES)
@pytest.mark.parametrize("drafter", ["good", "random", None])
@pytest.mark.parametrize("stock_kernels", [False, True])
def test_greedy_output_equals_plain_decoding(tiny, plain, monkeypatch, curve, drafter, stock_kernels):
    monkeypatch.setattr(FixedCosts, "curve", curve)
    with Engine(
        tiny.target, drafter and getattr(tiny, drafter), threads=1, stock_kernels=stock_kernels
    ) as engine:
        for prompt in (PROMPT, PROMPT[:1], "Hello there"):
            assert greedy(engine, prompt).tokens == greedy(plain, prompt).tokens


def test_trees_grow_as_passes_get_cheaper(tiny, monkeypatch):
    sizes = {}
    for curve in ("steep", "ours", "flat"):
        monkeypatch.setattr(FixedCosts, "curve", curve)
        with Engine(tiny.target, tiny.good, no_lookup=True, threads=1) as engine:
            stats = greedy(engine).stats
        sizes[curve] = stats.draft_n / stats.rounds
    assert sizes["steep"] < 0.1 < 1 < sizes["ours"] < 3 < sizes["flat"]


@pytest.mark.parametrize(("options", "branches"), [({}, True), ({"no_tree": True}, False)])
def test_branches_can_be_switched_off(tiny, monkeypatch, options, branches):
    plans = watch_plans(monkeypatch)
    with Engine(tiny.target, tiny.good, threads=1, **options) as engine:
        assert greedy(engine).stats.draft_n_accepted > 10
    assert any(plan.tree.spine < len(plan.tree) for plan in plans) == branches


def test_the_lookup_needs_no_drafter_and_can_be_switched_off(tiny, plain):
    answer = greedy(plain, max_tokens=40).tokens
    prompt = PROMPT + answer + PROMPT
    with Engine(tiny.target, threads=1) as engine, Engine(tiny.target, no_lookup=True) as without:
        result = greedy(engine, prompt, max_tokens=200)
        assert result.tokens == greedy(plain, prompt, max_tokens=200).tokens
        assert result.stats.acceptance_length > 1.3
        assert greedy(without, prompt).stats.draft_n == 0


def test_a_failing_drafter_is_backed_off_probed_and_used_again(tiny, monkeypatch, graph):
    context = Eagle3GraphContext if graph == OWN_GRAPH else Eagle3Context
    likeliest, decode, passes, is_wrong = context.likeliest, context.decode, Counter(), True

    def guess(self, row):
        return [(0, 0.9)] if is_wrong else likeliest(self, row)

    def counted(self, batch, states):
        passes[stage] += 1
        decode(self, batch, states)

    with Engine(tiny.target, tiny.good, no_lookup=True, threads=1, draft_graph=graph) as engine:
        monkeypatch.setattr(FixedCosts, "curve", "ours")
        monkeypatch.setattr(context, "likeliest", guess)
        monkeypatch.setattr(context, "decode", counted)
        stage, tokens, rounds = 0, 0, Counter()
        for piece in engine.stream(PROMPT, seed=1, temperature=0.3, max_tokens=1200):
            tokens += len(piece.tokens)
            rounds[stage] += 1
            stage, is_wrong = tokens // 200, tokens < 600
    assert passes[0] < 60
    assert 1 <= passes[1] <= 2
    assert 1 <= passes[2] <= 2
    assert rounds[1] == rounds[2] == 200
    assert rounds[5] < 160


def test_a_drafter_catches_up_after_a_large_window_overflows(tiny, monkeypatch):
    monkeypatch.setattr("time.perf_counter", count().__next__)
    monkeypatch.setattr(FixedCosts, "in_units", lambda self, ticks: ticks / 10)  # catching up is dear
    prompt = np.random.default_rng(0).integers(3, 259, 1020)
    with Engine(tiny.target, tiny.good, no_lookup=True, draft_window=1024, threads=1) as engine:
        assert engine.generate(prompt, seed=1, max_tokens=60).stats.draft_n_accepted > 20


def test_an_interrupt_while_branching_leaves_no_lane_behind(planned, monkeypatch):
    kind = type(planned._scheduler._decoder.drafter.context)
    share, lanes = kind.share, []

    def interrupted(self, source, destination, start, stop):
        share(self, source, destination, start, stop)
        lanes.append((self, destination))
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(kind, "share", interrupted)
        with pytest.raises(KeyboardInterrupt):
            greedy(planned)
    greedy(planned, max_tokens=1)
    ((context, lane),) = lanes
    assert context.cached(lane) == 0


def test_a_rounds_bookkeeping_does_not_grow_with_the_context(tiny, monkeypatch):
    """The work is counted as the positions that join or leave a lane of either KV cache."""
    truncate, share, touched = Context.truncate, Context.share, []

    def count_truncate(self, lane, length):
        touched.append(max(self.cached(lane) - length, 0))
        truncate(self, lane, length)

    def count_share(self, source, destination, start, stop):
        touched.append(stop - start)
        share(self, source, destination, start, stop)

    with Engine(tiny.target, tiny.good, threads=1, draft_window=64) as engine:
        pieces = engine.stream(np.random.default_rng(0).integers(3, 259, 1500), seed=1, max_tokens=200)
        next(pieces)
        monkeypatch.setattr(Context, "truncate", count_truncate)
        monkeypatch.setattr(Context, "share", count_share)
        assert list(pieces)[-1].result.stats.draft_n_accepted > 20
    assert 0 < max(touched) <= 64 + 8


def test_sequences_share_the_budget_of_a_pass(tiny, plain, monkeypatch):
    prompts, plans = [PROMPT, list(range(10, 160)) * 4, PROMPT, PROMPT[:1]], watch_plans(monkeypatch)
    with ExitStack() as stack:
        pair = open_models(tiny.target, tiny.good, stack)
        decoder = build_tree_decoder(pair, FixedCosts(), context_size=700, threads=1, slots=4)
        sequences = [greedy_sequence(pair.target, p, 30 + 5 * slot, slot) for slot, p in enumerate(prompts)]
        while unfinished := [sequence for sequence in sequences if sequence.finish_reason is None]:
            plans.clear()
            decoder.step(unfinished)
            assert sum(len(plan.tree) for plan in plans if plan.tree and not plan.reading) <= 32 + 2
    for sequence, prompt in zip(sequences, prompts, strict=True):
        result = sequence.take_piece().result
        assert result.tokens == greedy(plain, prompt, max_tokens=30 + 5 * sequence.slot).tokens
        assert result.stats.draft_n_accepted > 5
