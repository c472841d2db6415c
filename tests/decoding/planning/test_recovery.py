"""An engine whose first timings were bad is as fast as any other within one answer, on a simulated clock."""

import math
from itertools import pairwise

import numpy as np
import pytest

from eagle3_convert.readers.gguf_header import read_header
from eagle3_gguf import Engine
from eagle3_gguf.decoding.planning import saved_costs
from eagle3_gguf.decoding.planning.cost_curve import ROUGH_COSTS
from eagle3_gguf.decoding.planning.costs import CostModel
from eagle3_gguf.llama.context import Context
from eagle3_gguf.llama.target_context import TargetContext
from eagle3_gguf.loading.expected_costs import expected_costs
from tests.support.architectures import make_target
from tests.support.fixed_costs import CURVES
from tests.support.gguf_files import edit_gguf
from tests.support.prompts import PROMPT

PASS_SECONDS, DRAFT_COST, ANSWER = 0.02, 0.06, 128


class Machine:
    """A clock that moves only while a pass runs. `delay` gives the factor by which a pass is slowed."""

    def __init__(self, monkeypatch):
        self.now, self.delay, self.random = 0.0, lambda *_: 1, np.random.default_rng(0)
        decode = Context._decode

        def timed(context, batch, states):
            is_target, size = isinstance(context, TargetContext), len(batch)
            cost = CURVES["ours"](size) * (1 if is_target else DRAFT_COST)
            self.now += (
                PASS_SECONDS * cost * self.delay(is_target, size) * math.exp(self.random.normal(0, 0.04))
            )
            decode(context, batch, states)

        monkeypatch.setattr(Context, "_decode", timed)
        monkeypatch.setattr("time.perf_counter", lambda: self.now)


DELAYS = {
    "every draft": lambda is_target, size: 1 if is_target else 30,
    "every pass of the target": lambda is_target, size: 3 if is_target else 1,
    "plain passes": lambda is_target, size: 3 if is_target and size == 1 else 1,
    "passes with drafts": lambda is_target, size: 2.5 if is_target and size > 1 else 1,
    "passes of three and four": lambda is_target, size: 2.5 if is_target and size in (3, 4) else 1,
}


@pytest.mark.slow
@pytest.mark.parametrize("restarts", [False, True], ids=["same engine", "saved costs"])
@pytest.mark.parametrize("delayed", DELAYS)
def test_the_answer_after_next_runs_at_full_speed(tiny, tmp_path, monkeypatch, delayed, restarts):
    monkeypatch.setattr(saved_costs, "CostModel", CostModel)
    monkeypatch.setattr(saved_costs, "BUDGET_SECONDS", 0.7)
    machine = Machine(monkeypatch)

    def seconds_after_one_answer(name, delay):
        """Starts an engine under the delay, and times what follows its first undisturbed answer."""
        monkeypatch.setenv("EAGLE3_GGUF_CACHE", str(tmp_path / name))
        machine.delay = delay
        engine = Engine(tiny.target, tiny.good, no_lookup=True, threads=1)
        engine.generate(PROMPT, temperature=0, max_tokens=12)
        machine.delay = lambda *_: 1
        if restarts:
            engine.close()
            engine = Engine(tiny.target, tiny.good, no_lookup=True, threads=1)
        with engine:
            engine.generate(PROMPT, temperature=0, max_tokens=ANSWER)
            started = machine.now
            engine.generate(PROMPT, temperature=0, max_tokens=ANSWER)
        return machine.now - started

    undisturbed = seconds_after_one_answer("undisturbed", lambda *_: 1)
    assert undisturbed < 0.8 * ANSWER * PASS_SECONDS  # Drafting pays here.
    assert seconds_after_one_answer("disturbed", DELAYS[delayed]) < 1.05 * undisturbed


def test_a_mixtures_first_prices_follow_the_experts_that_drafts_add(tiny, tmp_path):
    assert expected_costs(read_header(tiny.target)) == list(ROUGH_COSTS)
    header = read_header(make_target("qwen3moe", tiny, tmp_path))  # Each token uses two of four experts.
    expert = sum(t.end - t.offset for name, t in header.tensors.items() if "exps" in name) / 4
    rest = sum(
        t.end - t.offset for name, t in header.tensors.items() if len(t.shape) == 2 and "embd" not in name
    )
    costs = expected_costs(header)
    assert costs[1:3] == pytest.approx([1, (rest + 3 * expert) / (rest + 2 * expert)])
    assert all(a < b for a, b in pairwise(costs))


def test_a_mixture_may_count_its_experts_layer_by_layer(tiny, tmp_path):
    path = make_target("qwen3moe", tiny, tmp_path)
    counts = [2] * read_header(path).count("block_count")
    listed = edit_gguf(path, tmp_path / "listed.gguf", {"qwen3moe.expert_used_count": counts})
    assert expected_costs(read_header(listed)) == expected_costs(read_header(path))
    with Engine(listed) as engine:
        assert engine.generate(PROMPT, max_tokens=4).tokens
