"""The first stage of training: prompts, the target's answers, and the shards that hold them."""

import json
import logging
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import save_file
from scipy.special import softmax

from architectures import make_target
from eagle3_convert.readers.gguf_rows import GgufRows
from eagle3_gguf import Eagle3Error
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.llama.target_context import TargetContext
from eagle3_gguf.text.prompt_files import PromptCase, read_prompts
from eagle3_gguf.text.prompter import Prompter
from eagle3_gguf.training import questions
from eagle3_gguf.training.collect import collect
from eagle3_gguf.training.recipe import Recipe
from eagle3_gguf.training.shards import Origin, ShardFolder, open_shards
from support import decode_all, edit_gguf, random_cases, read_gguf, transformers_pass
from systems import tapping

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


def test_a_template_that_prints_the_date_prints_the_same_one_on_any_day(tiny):
    template = "{{ strftime_now('%d %b %Y') }} {{ date_string }} {{ messages[0].content }}"
    with LlamaModel(tiny.target) as model:
        prompter = Prompter(model, 512, template)
        (question,) = questions.from_cases(prompter, [PromptCase("", "Hi", "")], 100, 0, ())
        assert prompter.detokenize(question.tokens) == "15 Jan 2026 15 Jan 2026 Hi"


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


def first_version_shard(folder, version="1"):
    """Spelt out, so that a change to the format shows here."""
    arrays = {
        "tokens": np.array([5, 6, 7], np.int32),
        "codes": np.full((3, 64), 3, np.int8),
        "scales": np.array([[0.5, 2]] * 3, np.float16),
        "labels": np.full((3, 24), 9, np.int32),
        "probabilities": np.eye(3, 24, dtype=np.float16),
        **{
            name: np.array(each)
            for name, each in (("lengths", [1, 2]), ("prompt_lengths", [1, 1]), ("keys", [8, 4]))
        },
    }
    origin = json.dumps({"identity": "abc", "name": "model", "taps": [2]})
    stated = {"format": "eagle3-gguf shard", "version": version, "origin": origin, "seconds": "1.5"}
    save_file(arrays, path := folder / "shard-00000-aaaaaa.safetensors", stated)
    return path


def test_the_first_format_opens_and_newer_or_damaged_shards_are_refused(tmp_path):
    path = first_version_shard(tmp_path)
    data = ShardFolder(tmp_path, Origin("abc", "any", [2]))
    sample = data.shards[0].read(1)
    assert (data.tokens, data.seconds, sample.key, sample.record.tokens.tolist()) == (3, 1.5, 4, [6, 7])
    assert sample.record.features()[0].tolist() == [1.5] * 32 + [6] * 32
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(Eagle3Error, match=r"not a readable shard.*Delete it"):
        open_shards(tmp_path)
    first_version_shard(tmp_path, version="2")
    with pytest.raises(Eagle3Error, match=r"version 2.*Update"):
        open_shards(tmp_path)


CONVERSATION = [
    ("system", "Be brief."),
    ("user", "Hi"),
    ("assistant", "Hello"),
    ("user", "Why?"),
    ("assistant", "So."),
]
SHAREGPT = [
    {"from": {"user": "human", "assistant": "gpt"}.get(role, role), "value": text}
    for role, text in CONVERSATION
]
OPENAI = [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in CONVERSATION]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.jsonl", json.dumps({"conversations": SHAREGPT})),
        ("p.jsonl", json.dumps({"messages": OPENAI})),
        ("p.json", json.dumps([{"id": 1, "conversations": SHAREGPT}], indent=2)),
        ("p", json.dumps([{"messages": OPENAI}])),
    ],
)
def test_conversations_are_cut_at_the_last_user_turn_that_fits(tiny, plain, tmp_path, name, text):
    (tmp_path / name).write_bytes(f"{text}\n\n".replace("\n", "\r\n").encode("utf-8-sig"))
    cases, turns = (
        read_prompts(tmp_path / name),
        [{"role": role, "content": text} for role, text in CONVERSATION],
    )
    whole, start = plain.tokenize(turns[:4]), plain.tokenize(turns[:2])
    for longest, expected in ((500, whole), (len(whole) - 1, start)):
        assert [each.tokens for each in questions.from_cases(plain.prompter, cases, longest, 0, ())] == [
            expected
        ]


def test_prompts_that_cannot_be_used_are_skipped_unless_they_are_all(plain, caplog):
    bad = [
        PromptCase("", "x" * 900, "Line 1"),
        PromptCase("", [{"role": "assistant", "content": "Hi"}], "Line 2"),
        PromptCase("", [7], "Line 3"),
    ]
    assert len(list(questions.from_cases(plain.prompter, bad + random_cases(2) * 2, 100, 0, ()))) == 2
    assert "Skipped 3 of 7 prompts" in caplog.text
    with pytest.raises(Eagle3Error, match=r"None of the prompts.*Line 1.*Raise -c"):
        list(questions.from_cases(plain.prompter, bad[:1], 100, 0, ()))


def test_a_line_of_text_that_opens_with_a_bracket_is_text(tmp_path):
    (tmp_path / "p.txt").write_text("[1] What is this?\rAnd this?")
    assert [case.prompt for case in read_prompts(tmp_path / "p.txt")] == ["[1] What is this?", "And this?"]
