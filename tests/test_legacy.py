"""The released functions that the product no longer calls still work."""

from contextlib import ExitStack

import pytest

from eagle3_convert import Eagle3Error
from eagle3_gguf._legacy import choose_context_size, gpu_names, has_gpu, load_pair
from eagle3_gguf.llama.devices import gpu_pointers
from eagle3_gguf.loading import sizing
from eagle3_gguf.loading.sources import ModelSources


def test_has_gpu_and_gpu_names_agree_and_count_no_worker(worker_names):
    assert has_gpu() == bool(gpu_names())
    assert len(gpu_names()) == len(gpu_pointers())


def test_a_loaded_models_context_is_checked_roughly(plain, monkeypatch):
    model = plain.prompter.model
    room = 20_000 * model.cache_bytes_per_token
    monkeypatch.setattr(sizing, "available_memory", lambda: room)
    assert choose_context_size(model, None, 8) == model.trained_context
    with pytest.raises(Eagle3Error, match="Lower -c or -np"):
        choose_context_size(model, None, contexts=16)


def test_load_pair_opens_a_target_and_its_drafter_until_the_stack_closes(tiny):
    with ExitStack() as stack:
        pair = load_pair(ModelSources.locate(tiny.target, tiny.good, no_draft=False), 0, stack)
        assert (pair.target.path, pair.drafter.path, pair.taps) == (tiny.target, tiny.good, [2, 4, 5])
        assert not pair.target.offloaded
    assert (pair.target.closed, pair.drafter.closed) == (True, True)
