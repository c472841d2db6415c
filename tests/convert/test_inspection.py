"""`inspect` describes checkpoints and GGUF files alike."""

import json

import pytest

from eagle3_convert import Eagle3Error
from eagle3_convert.inspection import inspect
from eagle3_convert.readers.gguf_header import read_header
from eagle3_convert.targets.facts import header_tokens
from tests.support import tiny_models
from tests.support.architectures import make_target
from tests.support.commands import assert_refused, run_cli, run_without
from tests.support.eagle3_drafters import converted
from tests.support.eagle3_variants import checkpoint_of
from tests.support.gguf_files import edit_gguf


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        (
            "sliding",
            {"method": "DFlash", "backbone": "Qwen3", "most_drafts": 4, "heads": [], "sliding_window": 8},
        ),
        ("speculators", {"method": "DSpark", "draft_vocabulary": 224, "heads": ["Markov", "confidence"]}),
        ("v4.1", {"backbone": "DeepSeek-V4.1", "drafter_layers": 3, "borrows": ["embedding", "head"]}),
    ],
)
def test_inspect_says_the_same_of_a_checkpoint_and_its_gguf(tiny, block_files, kind, expected):
    reports = [inspect(source, tiny.target) for source in block_files[kind]]
    for report in reports:
        assert report.items() >= (expected | {"taps": [2, 4, 7], "runs_in_llama_server": True}).items()
    assert reports[0]["parameters"] == reports[1]["parameters"]
    assert json.loads(run_cli("inspect", block_files[kind][0], "--json").stdout)["converts"] is True


def test_a_checkpoint_and_its_gguf_are_described_alike_without_llama_cpp(tiny):
    reports = [
        json.loads(
            run_without(["llama_cpp", "torch"], "inspect", source, "--target", tiny.folder, "--json").stdout
        )
        for source in (tiny.random_folder, tiny.random)
    ]
    weights = [
        each for name, each in tiny_models.drafter(tiny.model).tensors.items() if name.endswith("weight")
    ]
    expected = {"dialect": "SpecForge", "taps": [2, 4, 5], "vocabulary": 288, "draft_vocabulary": 224}
    expected |= {
        "borrows": ["embedding"],
        "runs_in_llama_server": True,
        "parameters": sum(each.size for each in weights),
    }
    for report in reports:
        assert report.items() >= expected.items()
        assert "assumed" in report["tap_rule"]
        assert report["bytes"] == pytest.approx(4 * report["parameters"], rel=0.01)


def test_with_no_target_the_usual_taps_stay_a_rule(tiny):
    report = inspect(tiny.good_folder)
    assert (report["taps"], report["borrows"], report["converts"]) == (None, ["embedding", "head"], True)
    assert "N/2" in report["tap_rule"]


def test_it_says_what_llama_server_cannot_do(tiny, tmp_path):
    for source in converted(checkpoint_of(tiny, "five normed taps")[0], tiny, tmp_path):
        report = inspect(source)
        assert (report["taps"], report["target_hidden_size"]) == ([1, 2, 3, 5, 7], 64)
        assert not report["runs_in_llama_server"]
        assert "more than three taps" in report["llama_server"]
    qwen2 = make_target("qwen2", tiny, tmp_path)
    assert "no taps for qwen2" in inspect(tiny.good, qwen2)["llama_server"]
    assert ["no taps" in inspect(each)["llama_server"] for each in (qwen2, tiny.target)] == [True, False]


def test_targets_and_checkpoints_that_do_not_convert_are_described(tiny, tmp_path):
    for source in (tiny.folder, tiny.target):
        assert inspect(source).items() >= {"role": "target", "layers": 8, "vocabulary": 288}.items()
    report = inspect(tiny_models.drafter(tiny.model, hidden_act="mish").save(tmp_path / "mish"))
    assert (report["dialect"], report["converts"]) == ("SpecForge", False)
    assert "hidden_act" in report["problem"]
    with pytest.raises(Eagle3Error, match="swapped"):
        inspect(tiny.target, tiny.good)


def test_a_full_model_is_checked_as_a_draft_model(tiny, tmp_path):
    assert {inspect(each, tiny.target)["role"] for each in (tiny.folder, tiny.target)} == {"draft model"}
    assert (
        inspect(tiny.folder, renamed_token(tiny, tmp_path))["role"] == "draft model with another vocabulary"
    )


def renamed_token(tiny, folder):
    tokens = [each.decode() for each in header_tokens(read_header(tiny.target))]
    tokens[70], tokens[71] = tokens[71], tokens[70]
    return edit_gguf(tiny.target, folder / "renamed.gguf", {"tokenizer.ggml.tokens": tokens})


def test_the_text_is_plain_whatever_the_file_says(tiny, tmp_path):
    text = run_cli(
        "inspect", edit_gguf(tiny.random, tmp_path / "d.gguf", {"eagle3.dialect": "a\x1b[2J\nb"})
    ).stdout
    assert {"Dialect               a?[2J?b", "Taps                  2, 4, 5"} <= set(text.splitlines())
    assert_refused(run_cli("inspect", tmp_path / "absent.gguf"), "Cannot find")
