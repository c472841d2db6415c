"""`check` gives its verdict on a drafter, and prints a command that mends a faulty one."""

import json
import shlex

import numpy as np
import pytest

from eagle3_convert import Overrides
from eagle3_convert.rewiring import rewire
from eagle3_gguf import Engine
from eagle3_gguf.bench.prompts import BUNDLED_PROMPTS
from eagle3_gguf.check.against_default import time_against_default
from eagle3_gguf.check.report import as_json, format_report
from eagle3_gguf.check.run import Findings, evaluate_pair
from eagle3_gguf.check.scoring import AcceptanceScore, Scorer
from eagle3_gguf.drafters.block import fp8_rounding
from eagle3_gguf.text.prompt_files import read_prompts
from tests.support import tiny_blocks
from tests.support.block_drafters import converted
from tests.support.commands import assert_refused, run_cli


@pytest.fixture
def few_prompts(tmp_path):
    (path := tmp_path / "prompts.txt").write_bytes(
        "\r\n\r\n".join(f"Question {n}?" for n in range(6)).encode("utf-16")
    )
    return ["--prompts", path, "-t", 1]


@pytest.mark.slow
def test_the_printed_command_mends_the_fault_and_the_status_says_so(tiny, tmp_path, few_prompts):
    rewire(tiny.good, faulty := tmp_path / "my drafter.gguf", Overrides(norm_before_residual=False))
    done = run_cli("check", "-m", tiny.target, "-md", faulty, *few_prompts)
    assert done.returncode == 3, done.stderr
    assert "is off, and should be on." in done.stdout
    (command,) = [shlex.split(line) for line in done.stdout.splitlines() if "eagle3-gguf convert" in line]
    assert run_cli(*command[1:], cwd=tmp_path).returncode == 0
    mended = tmp_path / "my drafter-fixed.gguf"

    again = run_cli("check", "-m", tiny.target, "-md", mended, "--json", *few_prompts)
    report = json.loads(again.stdout)
    assert (again.returncode, report["verdict"], report["faults"], report["fix"]) == (0, "sound", [], None)
    assert f"raises the acceptance length to {report['acceptance_length']:.2f}" in done.stdout
    assert report["acceptance_by_depth"] == sorted(report["acceptance_by_depth"], reverse=True)
    assert report["speedup"] == report["tokens_per_second"] / report["plain_tokens_per_second"]
    assert "Against the default, the lookup alone: " in done.stdout
    assert report["against_default"]["prompts"] >= 5
    assert again.stderr.count("Drafting with") == 1


@pytest.mark.parametrize("is_on", [False, True])
def test_the_drafter_is_scored_with_the_fp8_cache_if_asked(tiny, tmp_path, monkeypatch, is_on):
    drafter = converted(tiny_blocks.deepseek(tiny.model, head_dim=128), tiny.target, tmp_path)[1]
    score, roundings = Scorer.score, []

    def watched(scorer, path, answers, taps=None):
        with monkeypatch.context() as patch:
            patch.setattr(fp8_rounding, "round_to_fp8", lambda *_: roundings.append(True))
            return score(scorer, path, answers[:1], taps)

    monkeypatch.setattr(Scorer, "score", watched)
    monkeypatch.setattr("eagle3_gguf.check.run.suspects_of", lambda *_: [])
    with Engine(tiny.target, drafter, draft_fp8_cache=is_on, threads=1, ctx_size=1024) as engine:
        evaluate_pair(engine, read_prompts(BUNDLED_PROMPTS)[:2], draft_fp8_cache=is_on)
    assert bool(roundings) == is_on


def test_a_drafter_for_another_model_fails_and_none_is_an_error(tiny, few_prompts):
    done = run_cli("check", "-m", tiny.target, "-md", tiny.random, *few_prompts)
    assert (done.returncode, "almost never right" in done.stdout) == (3, True)
    assert "needs more training" in done.stdout
    assert_refused(run_cli("check", "-m", tiny.target), "no drafter", "-md")
    few_prompts[1].write_text("Only one")
    assert_refused(
        run_cli("check", "-m", tiny.target, "-md", tiny.good, *few_prompts), "too few", "--prompts"
    )


def test_it_scores_a_draft_model_and_an_mtp_head(tiny, small_models, targets_with_heads):
    for files in ((tiny.target, small_models["qwen2"]), (targets_with_heads["glm4moe"],)):
        with Engine(*files, threads=1, ctx_size=2048) as engine:
            findings = evaluate_pair(engine, read_prompts(BUNDLED_PROMPTS)[:3])
        assert (findings.verdict, findings.is_draft_model) == ("sound", len(files) == 2)


def test_a_weak_draft_model_is_not_said_to_need_training():
    score = AcceptanceScore([np.array([1, 0, 0, 0, 0, 0])])
    text = format_report(as_json(Findings(score, 1, 1, is_draft_model=True), "small.gguf", "target.gguf"))
    assert "draft model is seldom right" in text
    assert "more training" not in text


def test_a_comparison_that_fails_is_reported_beside_the_findings(tiny):
    arguments = {"model": tiny.target, "draft": tiny.good, "threads": 1, "chain": 2}
    comparison = time_against_default(arguments, read_prompts(BUNDLED_PROMPTS)[:1])
    report = as_json(Findings(AcceptanceScore([np.array([1])]), 1, 1), "a", "b", comparison)
    assert "Against the default: not measured. A comparison needs 5" in format_report(report)
    assert time_against_default(arguments | {"draft": None}, []) is None
