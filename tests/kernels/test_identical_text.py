"""Drafting changes no bit of the logits for mixtures, sliding windows, soft caps and a Q8_0 KV cache."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as TensorType
from gguf import quantize

from eagle3_convert import convert_target
from eagle3_gguf import Engine
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.models.pass_size import multiplied_weights
from scripts.compare_plain import compare
from tests.support import tiny_models
from tests.support.architectures import make_target
from tests.support.crowds import text_of
from tests.support.draft_trace import relative_error
from tests.support.generation import watch_plans
from tests.support.gguf_files import edit_gguf, read_gguf
from tests.support.packed_models import load_and_measure, logits_of
from tests.support.prompts import PROMPT
from tests.support.systems import needs_kernels

pytestmark = needs_kernels

MIXTURES = {"granitemoe": TensorType.Q8_0, "qwen3moe": TensorType.Q4_0, "gpt-oss": TensorType.MXFP4}


def with_quantised_experts(architecture, tiny, folder):
    path, kind = make_target(architecture, tiny, folder), MIXTURES[architecture]
    experts = {
        name: quantize(tensor.data, kind)
        for name, tensor in read_gguf(path)[1].items()
        if "exps.weight" in name
    }
    return edit_gguf(path, folder / "quantised.gguf", tensors=experts, quantised_as=kind)


def assert_same_bits(monkeypatch, target, drafter, tokens=300, **options):
    plans = watch_plans(monkeypatch)
    with (
        Engine(target, drafter, threads=2, **options) as engine,
        Engine(target, no_draft=True, threads=1, **options) as plain,
    ):
        result = compare(engine, plain, PROMPT * 3, temperature=0.9, seed=1, max_tokens=tokens)
    assert (result.rounding, result.parted) == (0, False)
    assert result.same_tokens > 0.6 * tokens
    assert sum(len(plan.tree) > plan.tree.spine for plan in plans if plan.tree) > 10  # Trees had branches.


@pytest.mark.parametrize("architecture", MIXTURES)
def test_the_experts_are_packed_and_agree_with_stock_kernels(tiny, tmp_path, caplog, architecture):
    path = with_quantised_experts(architecture, tiny, tmp_path)
    loaded, taken = load_and_measure(path, caplog)
    sizes = [
        each.end - each.offset for each in multiplied_weights(loaded.header).values() if each.shape[-2] > 4
    ]
    assert taken == pytest.approx(sum(sizes) / 2**20, abs=0.015)
    ours = logits_of(loaded, threads=3)
    assert np.array_equal(ours, logits_of(loaded))
    assert relative_error(ours, logits_of(LlamaModel(path, stock_kernels=True))) < 0.03


@pytest.mark.parametrize("architecture", MIXTURES)
def test_mixtures(tiny, tmp_path, monkeypatch, architecture):
    assert_same_bits(monkeypatch, with_quantised_experts(architecture, tiny, tmp_path), tiny.good)


@pytest.mark.parametrize("architecture", ["gemma2", "gemma3"])
def test_sliding_windows_and_soft_caps(tiny, tmp_path, monkeypatch, architecture):
    path = make_target(architecture, tiny, tmp_path)
    assert relative_error(logits_of(LlamaModel(path)), logits_of(LlamaModel(path, stock_kernels=True))) < 0.01
    # Gemma 2's head is its embedding, so the tiny drafter cannot guess its tokens, and it drafts for itself.
    assert_same_bits(monkeypatch, path, path if architecture == "gemma2" else tiny.good)


def test_a_sliding_window_whose_cells_are_recycled(tiny, tmp_path, monkeypatch, caplog):
    path = make_target("gemma3", tiny, tmp_path)
    with Engine(path, no_draft=True, threads=1) as plain:
        monkeypatch.setattr("eagle3_gguf.loading.sizing.available_memory", lambda: 2e6)
        caplog.set_level("DEBUG", "eagle3_gguf")
        with Engine(path, tiny.good, threads=1, batch_size=128) as engine:
            result = compare(engine, plain, text_of(0, 600), temperature=0, max_tokens=400)
    assert "SWA KV cache, size = 256 cells" in caplog.text
    assert (result.rounding, result.same_tokens) == (0, 400)


@pytest.mark.parametrize("head_size", [32, 64])  # llama.cpp rotates the larger heads before it rounds them.
@pytest.mark.parametrize("values", ["q8_0", "f16"])
def test_a_q8_0_kv_cache(tiny, tmp_path, monkeypatch, head_size, values):
    convert_target(
        tiny_models.target(head_dim=head_size).save(tmp_path), path := tmp_path / "wide.gguf", "f16"
    )
    assert_same_bits(monkeypatch, path, tiny.good, cache_type_k="q8_0", cache_type_v=values)
