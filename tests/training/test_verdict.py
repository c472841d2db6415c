"""`train` ends in a verdict. Only a winner becomes the default, and a failure loses nothing."""

import json
from dataclasses import replace

import pytest

from eagle3_gguf import Eagle3Error, Engine
from eagle3_gguf.loading.speed_comparison import SpeedComparison
from eagle3_gguf.models.trained import trained_drafter
from eagle3_gguf.training import verdict
from eagle3_gguf.training.recipe import Hardware, Measuring, Recipe
from eagle3_gguf.training.run import run_training
from eagle3_gguf.training.shards import open_shards
from eagle3_gguf.training.verdict import HeldOutPrompts, decide
from tests.support.prompts import random_cases

FASTER, EQUAL = (SpeedComparison("the lookup alone", [speed] * 6, [10.0] * 6) for speed in (12.0, 10.1))
RECIPE = Recipe(max_tokens=8, epochs=0.1, vocabulary=64, ctx_size=96)
CASES, SPARE = random_cases(8), random_cases(5, seed=1)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Keeps the winners from the other tests."""
    monkeypatch.setenv("EAGLE3_GGUF_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def train(tiny, tmp_path):
    def train(**settings):
        hardware, measuring = Hardware(threads=1, device="cpu"), Measuring(**settings)
        trained = run_training(tiny.target, CASES, tmp_path / "out", RECIPE, hardware, measuring=measuring)
        return trained, json.loads((tmp_path / "out" / "training.json").read_text())["verdict"]

    return train


def test_a_winner_is_found_with_no_flag_and_only_another_winner_replaces_it(tiny):
    lost = decide(EQUAL, tiny.target, tiny.random).describe("my model.gguf", tiny.random)
    assert lost.startswith("Verdict: no gain; not used.")
    assert ("Use it with" in lost, trained_drafter(tiny.target)) == (False, None)

    won = decide(FASTER, tiny.target, tiny.good)
    lines = won.describe("my model.gguf", tiny.good).splitlines()
    assert lines[0].startswith("Verdict: 1.20x faster than the default")
    assert lines[1].endswith(f"delete {won.kept_as}")
    assert lines[2] == "Use it with: eagle3-gguf chat -m 'my model.gguf'"
    with Engine(tiny.target, threads=1) as engine:
        assert engine.draft_path == won.kept_as

    decide(EQUAL, tiny.target, tiny.random)
    assert won.kept_as.read_bytes() == tiny.good.read_bytes()
    decide(FASTER, tiny.target, tiny.random)
    assert won.kept_as.read_bytes() == tiny.random.read_bytes()


def test_a_winner_that_cannot_be_kept_can_still_be_named(tiny, cache):
    cache.write_text("a file")
    text = decide(FASTER, tiny.target, tiny.good).describe("model.gguf", tiny.good)
    assert "could not be made the default" in text
    assert f"-md {tiny.good}" in text


def test_a_run_is_measured_against_an_earlier_winner_on_prompts_that_it_did_not_learn(
    tiny, train, monkeypatch
):
    earlier, timed, generate = decide(FASTER, tiny.target, tiny.good).kept_as, set(), Engine.generate

    def watched(engine, prompt, **options):
        timed.add(tuple(prompt))
        return generate(engine, prompt, **options | {"max_tokens": 12})

    monkeypatch.setattr(Engine, "generate", watched)
    trained, summary = train(spare_prompts=CASES + SPARE)
    assert (summary["default"], summary["prompts"]) == (f"the drafter that you trained ({earlier})", 6)
    assert (summary["kept_as"] is not None) == (summary["outcome"] == "faster")
    (shard,) = open_shards(trained.data)
    samples = sorted(map(shard.read, range(len(CASES))), key=lambda sample: sample.key)
    was_timed = [tuple(each.record.tokens[: each.prompt_length]) in timed for each in samples]
    assert was_timed == [True] + [False] * 7  # The first is the held-out one.
    assert not list(trained.data.glob("fit-*"))


def test_a_failure_while_measuring_keeps_the_drafter_and_the_same_command_tries_again(train, monkeypatch):
    def fail(*_):
        raise Eagle3Error("No room. Free some.")

    monkeypatch.setattr(verdict, "compare_with_default", fail)
    trained, summary = train()
    assert (summary["outcome"], summary["problem"]) == ("not measured", "No room. Free some.")
    assert "Use it with" not in trained.verdict.describe("model.gguf", trained.drafter)
    drafter = trained.drafter.read_bytes()

    monkeypatch.setattr(verdict, "compare_with_default", lambda *_: FASTER)
    trained, summary = train()
    assert (summary["outcome"], summary["kept_as"]) == ("faster", str(trained.verdict.kept_as))
    assert trained.verdict.kept_as.read_bytes() == drafter
    assert not list(trained.data.glob("fit-*"))


@pytest.mark.parametrize(("minutes", "phrase"), [(0, "--measure-minutes is 0"), (1, "Give more --prompts")])
def test_a_drafter_that_is_not_measured_is_not_used(tiny, train, minutes, phrase):
    trained, summary = train(minutes=minutes)
    assert phrase in summary["problem"]
    assert (trained_drafter(tiny.target), list(trained.data.glob("fit-*"))) == (None, [])


def test_spare_prompts_are_used_only_if_the_users_own_are_few(plain):
    prompts = HeldOutPrompts(random_cases(40, seed=2), SPARE, set(), RECIPE)
    spare = sorted(plain.tokenize(case.prompt) for case in SPARE)
    assert not [each for each in prompts.tokenize(plain.prompter) if each in spare]
    assert sorted(replace(prompts, cases=()).tokenize(plain.prompter)) == spare
