"""A quantised KV cache works where llama.cpp can keep one, and is refused elsewhere."""

import numpy as np
import pytest

from eagle3_convert import Eagle3Error
from eagle3_gguf import Engine
from eagle3_gguf.config.limits import CACHE_TYPES, is_quantised
from eagle3_gguf.llama import cache_types
from eagle3_gguf.llama.devices import HOST, Placement
from eagle3_gguf.llama.footprint import CACHE
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.llama.target_context import TargetContext
from tests.support.architectures import make_target
from tests.support.generation import decode_all, greedy
from tests.support.prompts import PROMPT


@pytest.mark.parametrize("flags", [{"cache_type_k": "q8_0", "flash_attn": False}, {"cache_type_v": "q4_0"}])
def test_heads_that_a_quantised_cache_cannot_hold(tiny, tmp_path, flags):
    with pytest.raises(Eagle3Error, match=r"-ct[kv]"):
        Engine(make_target("qwen2", tiny, tmp_path), **flags)


def logits_with(path, flash_attention, *cache_types):
    with LlamaModel(
        path, placement=Placement(flash_attention=flash_attention, cache_types=cache_types)
    ) as model:
        return decode_all(TargetContext(model, cells=64, outputs=len(PROMPT)), PROMPT)


@pytest.mark.parametrize("flash_attention", [None, False])
@pytest.mark.parametrize("name", [name for name in CACHE_TYPES if name not in ("f16", "f32")])
def test_each_cache_type_rounds_the_logits_a_little(tiny, name, flash_attention):
    values = "f16" if flash_attention is False and is_quantised(name) else name
    expected = logits_with(tiny.target, flash_attention, "f16", "f16")
    found = logits_with(tiny.target, flash_attention, name, values)
    assert 0 < np.abs(found - expected).max() < 0.5 * expected.std()


def test_trees_run_in_a_quantised_cache_of_about_half_the_size(tiny, planned):
    types = {"cache_type_k": "q8_0", "cache_type_v": "q8_0", "threads": 1}
    with (
        Engine(tiny.target, tiny.good, **types) as ours,
        Engine(tiny.target, no_draft=True, **types) as plain,
    ):
        result = greedy(ours)
        assert result.tokens == greedy(plain).tokens
        assert result.stats.acceptance_length > 1.3
        assert 0.5 < ours.fit.footprint[HOST, CACHE] / planned.fit.footprint[HOST, CACHE] < 0.62


def test_a_cache_type_that_a_device_cannot_write(on_workers, worker_names, monkeypatch):
    """A worker says yes to everything, and Vulkan no to FP8."""
    assert greedy(on_workers(cache_type_v="f8_e4m3")).tokens
    ask = cache_types.call
    monkeypatch.setattr(
        cache_types, "call", lambda name, *given: "supports" not in name and ask(name, *given)
    )
    with pytest.raises(Eagle3Error, match=f"{worker_names[0]} cannot keep a cache in f8_e4m3. Use -ctv"):
        on_workers(cache_type_v="f8_e4m3")
