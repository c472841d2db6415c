"""The first stage of training stores the target's answers and hidden states, within its budgets."""

import logging
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import softmax

from eagle3_convert.readers.gguf_rows import GgufRows
from eagle3_gguf import Eagle3Error
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.llama.target_context import TargetContext
from eagle3_gguf.text.prompter import Prompter
from eagle3_gguf.training.collect import collect
from eagle3_gguf.training.recipe import Recipe
from eagle3_gguf.training.samples import MIN_SAMPLES
from eagle3_gguf.training.shards import Origin, ShardFolder, open_shards
from tests.support.architectures import make_target
from tests.support.generation import decode_all
from tests.support.gguf_files import edit_gguf, read_gguf
from tests.support.prompts import random_cases
from tests.support.systems import tapping
from tests.support.transformers_pass import transformers_pass

TAPS = [2, 6, 7]
SHORT = Recipe(max_tokens=16)


def collected(target, folder, cases, recipe=SHORT, taps=TAPS):
    data = ShardFolder(folder, Origin(GgufRows(target).identity(), target.stem, taps))
    with LlamaModel(target) as model:
        collect(model, cases, data, recipe, threads=1)
    return [shard.read(number) for shard in open_shards(folder) for number in range(len(shard.keys))]


def assert_records(sample, features, logits):
    record, expected = sample.record, softmax(logits, axis=1)
    assert np.abs(record.features() - features).max() < 0.015 * np.abs(features).max()
    stored = np.take_along_axis(expected, record.labels, axis=1) * (record.probabilities > 0)
    np.testing.assert_allclose(record.probabilities, stored, atol=0.02)
    np.testing.assert_allclose(record.probabilities[:, 0], expected.max(axis=1), atol=0.02)


@pytest.mark.parametrize("memory", [1e12, 0])
def test_shards_hold_what_transformers_computes_though_lanes_are_used_again(
    tiny, tmp_path, monkeypatch, memory
):
    monkeypatch.setattr("eagle3_gguf.training.generation.available_memory", lambda: memory)
    samples = collected(tiny.target, tmp_path, random_cases(130), replace(SHORT, ctx_size=200))
    assert len({sample.key for sample in samples}) == len(samples) == 130
    for sample in (samples[0], samples[70], samples[-1]):
        logits, states = transformers_pass(tiny.folder, sample.record.tokens.tolist())
        assert_records(sample, np.concatenate([states[tap] for tap in TAPS], axis=1), logits)
        assert len(sample.record) == sample.prompt_length + 16
        for at in range(sample.prompt_length, len(sample.record)):
            assert sample.record.tokens[at] in sample.record.labels[at - 1]


@pytest.mark.parametrize("architecture", tapping(["qwen2", "gemma3", "qwen35", "mamba"]))
def test_other_targets_record_in_a_crowd_what_they_would_alone(tiny, tmp_path, architecture):
    target = make_target(architecture, tiny, tmp_path)
    samples = collected(target, tmp_path, random_cases(60))
    with LlamaModel(target) as model:
        context = TargetContext(model, cells=256, outputs=256, taps=TAPS)
        for sample in samples[::7]:
            context.truncate(0, 0)
            logits = decode_all(context, sample.record.tokens.tolist())
            assert_records(sample, context.features(range(len(logits))), logits)


def test_the_disk_budget_holds_and_a_larger_one_goes_on_with_other_prompts(
    tiny, tmp_path, caplog, monkeypatch
):
    monkeypatch.setattr("eagle3_gguf.training.collect._ESTIMATE_SECONDS", 1e-9)  # a coarse clock can read 0
    caplog.set_level(logging.INFO)
    cases = random_cases(200)
    first = collected(tiny.target, tmp_path, cases, replace(SHORT, disk_gb=0.002))
    assert 1e6 < sum(path.stat().st_size for path in tmp_path.iterdir()) < 2e6
    assert "2 MB of disk" in caplog.text
    assert "The limit is --disk-gb" in caplog.text
    both = collected(tiny.target, tmp_path, cases)
    assert len(first) < len(both) == len({sample.key for sample in both}) == 200
    assert len(collected(tiny.target, tmp_path, cases)) == 200


def test_the_time_budget_ends_prompts_that_the_target_writes_without_end(tiny, tmp_path, monkeypatch):
    ticks = iter(range(10**6))
    monkeypatch.setattr("eagle3_gguf.training.collect.monotonic", lambda: next(ticks))  # one for each pass
    samples = collected(tiny.target, tmp_path, None, replace(SHORT, collect_minutes=3))
    assert 160 < sum(shard.seconds for shard in open_shards(tmp_path)) < 184
    with LlamaModel(tiny.target) as model:
        texts = [
            Prompter(model, 512).detokenize(each.record.tokens[: each.prompt_length]) for each in samples
        ]
    assert len(set(texts)) == len(texts) > 20
    for text in texts:
        assert text.startswith("<|im_start|>user\n")
        assert text.endswith("<|im_end|>\n<|im_start|>assistant\n")


@pytest.mark.parametrize("passes", [1, 20])
@pytest.mark.parametrize(
    "cases", [None, [replace(each, prompt=each.prompt * 9) for each in random_cases(60)]]
)
def test_a_collection_that_is_too_short_for_any_answer_still_gives_a_fit_enough(
    tiny, tmp_path, monkeypatch, cases, passes
):
    ticks = iter(range(10**6))
    monkeypatch.setattr("eagle3_gguf.training.collect.monotonic", lambda: next(ticks))  # one for each pass
    samples = collected(tiny.target, tmp_path, cases, Recipe(collect_minutes=passes / 60))
    assert sum(len(each.record) - each.prompt_length >= 8 for each in samples) >= MIN_SAMPLES
    assert sum(shard.seconds for shard in open_shards(tmp_path)) < passes + 30


def test_another_targets_shards_are_refused_and_so_are_other_taps(tiny, tmp_path):
    collected(tiny.target, tmp_path, random_cases(2))
    name = "blk.5.attn_v.weight"
    tuned = edit_gguf(
        tiny.target, tmp_path / "tuned.gguf", None, {name: read_gguf(tiny.target)[1][name].data * 1.01}
    )
    with pytest.raises(Eagle3Error, match=r"another target or quantisation \(target\)"):
        collected(tuned, tmp_path, random_cases(2))
    with pytest.raises(Eagle3Error, match=r"holds the taps \[2, 6, 7\]"):
        collected(tiny.target, tmp_path, random_cases(2), taps=[1, 2, 3])
    renamed = edit_gguf(tiny.target, tmp_path / "renamed.gguf", {"general.name": "Mine"})
    assert len(collected(renamed, tmp_path, random_cases(3))) == 3
