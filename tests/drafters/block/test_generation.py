"""Block drafters that were fitted and converted run in the engine, the commands and llama-server."""

import json

import numpy as np
import pytest
import torch

from eagle3_convert import Overrides
from eagle3_convert.rewiring import rewire
from eagle3_gguf import Engine
from eagle3_gguf.bench.prompts import BUNDLED_PROMPTS
from eagle3_gguf.check.recording import Recorder
from eagle3_gguf.check.run import evaluate_pair
from eagle3_gguf.drafters.block.context import BlockContext
from eagle3_gguf.text.prompt_files import read_prompts
from tests.support import tiny_blocks
from tests.support.block_drafters import BUILDERS, converted, tables_of
from tests.support.commands import run_cli
from tests.support.crowds import assert_as_alone, crowd, text_of
from tests.support.deepseek_targets import make_deepseek_target
from tests.support.fit_block import fit
from tests.support.fixed_costs import FixedCosts
from tests.support.generation import greedy, watch_plans
from tests.support.prompts import PROMPT


def fitted(build, tiny, target, folder):
    """To the target's own answers."""
    with Engine(target, no_draft=True, ctx_size=1024, threads=1) as engine:
        recorder = Recorder(engine.prompter, tiny_blocks.TAPS, threads=1)
        answers = [
            (prompt, greedy(engine, prompt, max_tokens=60).tokens)
            for prompt in (text_of(s, 6) for s in range(100, 160))
        ]
        samples = [recorder.record(prompt, answer) for prompt, answer in answers]
    texts = [(each.tokens, torch.from_numpy(each.features(tiny_blocks.TAPS))) for each in samples]
    return converted(fit(build(tiny.model), *tables_of(tiny.model), texts, 250), target, folder)


@pytest.fixture(scope="module")
def drafters(tiny, tmp_path_factory):
    return {
        kind: fitted(BUILDERS[kind], tiny, tiny.target, tmp_path_factory.mktemp(kind))[1]
        for kind in ("dflash", "dspark")
    }


@pytest.mark.parametrize("options", [{"chain": 3}, {"no_lookup": True}, {}], ids=str)
@pytest.mark.parametrize("kind", ["dflash", "dspark"])
def test_the_text_is_the_targets_and_acceptance_far_above_chance(tiny, drafters, plain, kind, options):
    with Engine(tiny.target, drafters[kind], threads=1, **options) as engine:
        for prompt in (PROMPT, text_of(0, 700)):
            result = greedy(engine, prompt, max_tokens=120)
            assert result.tokens == greedy(plain, prompt, max_tokens=120).tokens
            assert result.stats.acceptance_by_depth[0] > 0.2  # chance is 1 in 288
        sampled = {"max_tokens": 80, "temperature": 0.9, "seed": 5}
        assert engine.generate(PROMPT, **sampled).tokens == plain.generate(PROMPT, **sampled).tokens


@pytest.mark.parametrize("options", [{"chain": 3}, {"draft_window": 64}], ids=str)
@pytest.mark.parametrize("kind", ["dflash", "dspark"])
def test_a_crowd_gets_what_each_would_alone(tiny, drafters, plain, kind, options):
    with Engine(tiny.target, drafters[kind], ctx_size=400, threads=1, parallel=3, **options) as engine:
        sequences = crowd(engine, 2, count=24)
    assert_as_alone(sequences, plain)
    assert sum(sum(each.tally.accepted_at) for each in sequences) > 100


def test_a_chain_is_as_long_as_asked_or_as_the_block(tiny, drafters, monkeypatch, caplog):
    for chain, verified in ((2, 2), (9, 5)):
        plans = watch_plans(monkeypatch)
        with Engine(tiny.target, drafters["dspark"], threads=1, chain=chain) as engine:
            greedy(engine)
        assert {len(plan.tree) - 1 for plan in plans[1:8]} == {verified}
    assert "holds 5 drafts" in caplog.text


def test_the_confidence_head_sets_how_much_of_a_block_is_verified(tiny, drafters, monkeypatch):
    monkeypatch.setattr(FixedCosts, "curve", "ours")
    sizes = {}
    for name, confidence in (
        ("own", None),
        ("sure", lambda *_: 0.99),
        ("falling", lambda _, row: 0.9 * (row == 0)),
    ):
        with (
            monkeypatch.context() as patch,
            Engine(tiny.target, drafters["dspark"], threads=1, no_lookup=True, no_tree=True) as engine,
        ):
            plans = watch_plans(patch)
            if confidence:
                patch.setattr(BlockContext, "confidence", confidence)
            greedy(engine, max_tokens=100)
        sizes[name] = [len(plan.tree) for plan in plans[1:]]
    assert len(set(sizes["own"])) >= 3
    assert sizes["falling"][0] == 2 < sizes["sure"][0]


def test_a_block_whose_pass_costs_more_than_one_draft_gains_is_still_used(tiny, drafters, monkeypatch):
    dear = FixedCosts().costs(0)._replace(draft=[0.5] * 8)
    monkeypatch.setattr(FixedCosts, "costs", lambda *_, **__: dear)
    with Engine(tiny.target, drafters["dspark"], threads=1, no_lookup=True) as engine:
        stats = greedy(engine, max_tokens=40).stats
    assert stats.drafted_rounds > stats.rounds / 2


@pytest.mark.parametrize("kind", ["dspark", "dflash"])
def test_a_useless_drafter_rests_and_is_reported(tiny, plain, tmp_path, monkeypatch, caplog, kind):
    monkeypatch.setattr(FixedCosts, "curve", "linear")
    with Engine(tiny.target, BUILDERS[kind](tiny.model).save(tmp_path), threads=1, no_lookup=True) as engine:
        result = greedy(engine, max_tokens=900)
    assert result.tokens == greedy(plain, max_tokens=900).tokens
    assert result.stats.drafted_rounds < 60
    assert "Acceptance is near zero" in caplog.text


@pytest.mark.parametrize(("version", "architecture"), [("4.1", "deepseek41"), ("4", "deepseek4")])
@pytest.mark.slow
def test_deepseek_targets_run_with_their_own_kind_of_drafter_and_a_good_one(
    tiny, tmp_path, version, architecture
):
    target = make_deepseek_target(architecture, tiny, tmp_path)
    taps = (5, 6, 7) if version == "4.1" else (6, 7, 8)  # the last three, as published
    own = tiny_blocks.deepseek(tiny.model, version, taps=taps).save(tmp_path / "own")
    good = fitted(tiny_blocks.dspark, tiny, target, tmp_path)[1]
    with Engine(target, no_draft=True, threads=1) as plain:
        for drafter, options in ((own, {"chain": 4}), (own, {}), (good, {"chain": 3}), (good, {})):
            with Engine(target, drafter, threads=1, no_lookup=True, **options) as engine:
                for prompt in (PROMPT, text_of(0, 300)):
                    result = greedy(engine, prompt)
                    assert result.tokens == greedy(plain, prompt).tokens
                    assert (
                        result.stats.draft_n > result.stats.draft_n_accepted >= (10 if drafter == good else 0)
                    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dflash", "dspark"])
def test_llama_server_drafts_as_we_do_from_the_same_file(tiny, drafters, llama_server, kind):
    models = ["-m", tiny.target, "-md", drafters[kind]]
    done = run_cli("bench", *models, "--peer", llama_server, "--chain", 3, "-n", 24, "-t", 1, "--json")
    assert done.returncode == 0, done.stderr
    overall = json.loads(done.stdout)["overall"]
    assert overall["ours"]["draft_n_accepted"] > 50
    for count in ("draft_n", "draft_n_accepted"):
        assert overall["peer"][count] == pytest.approx(overall["ours"][count], rel=0.02)


@pytest.mark.slow
def test_check_passes_a_sound_block_drafter_and_mends_a_faulty_one(tiny, drafters, tmp_path):
    cases = read_prompts(BUNDLED_PROMPTS)[:6]
    rewire(drafters["dflash"], faulty := tmp_path / "faulty.gguf", Overrides(rope_base=2.0))
    with Engine(tiny.target, drafters["dspark"], threads=1, ctx_size=2048) as engine:
        sound = evaluate_pair(engine, cases)
    with Engine(tiny.target, faulty, threads=1, ctx_size=2048) as engine:
        found = evaluate_pair(engine, cases)
    assert sound.score.by_depth[0] > 0.3
    assert not sound.faults
    assert np.all(np.diff(sound.score.by_depth) <= 0)
    assert found.fix.rope_base in (5000.0, 10000.0)
