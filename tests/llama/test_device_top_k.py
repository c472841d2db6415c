"""Ranking logits on a device changes no answer."""

import pytest

from eagle3_gguf.llama.device_top_k import DeviceTopK
from tests.support.generation import greedy
from tests.support.prompts import PROMPT
from tests.support.systems import needs_kernels


@pytest.mark.parametrize(
    "sampling",
    [
        {"temperature": 0},
        {"temperature": 0, "repeat_penalty": 1.5},
        {},
        {"top_k": 0},
        {"top_k": 100, "temperature": 2},
    ],
)
def test_ranking_on_the_device_changes_no_answer(on_workers, monkeypatch, sampling):
    ranked = on_workers(chain=3).generate(PROMPT, max_tokens=40, seed=3, **sampling)
    monkeypatch.setenv("EAGLE3_GGUF_HOST_LOGITS", "1")
    assert on_workers(chain=3).generate(PROMPT, max_tokens=40, seed=3, **sampling).tokens == ranked.tokens


@needs_kernels
def test_a_device_that_ranks_wrongly_is_not_trusted(on_workers, plain, monkeypatch, caplog):
    ranking = DeviceTopK._ranking
    monkeypatch.setattr(
        DeviceTopK, "_ranking", lambda self, rows, count: ranking(self, rows._replace(columns=64), count)
    )
    assert greedy(on_workers()).tokens == greedy(plain).tokens
    assert "ranks logits wrongly" in caplog.text
