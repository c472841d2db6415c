"""Our kernels run whatever the clock and the memory say, and llama.cpp's if ours are wrong or missing."""

import logging
import math
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from gguf import GGMLQuantizationType as TensorType

from eagle3_gguf import Engine
from eagle3_gguf.ggml import bindings
from eagle3_gguf.kernels import backend, selection
from tests.support.packed_models import load_and_measure, logits_of
from tests.support.prompts import PROMPT
from tests.support.systems import needs_kernels

pytestmark = needs_kernels


def with_trials(monkeypatch, change):
    """Passes each of our kernels' start-up trials of Q5_K through `change`."""
    measured = selection.trial

    def trial(kernels, kind):
        result = measured(kernels, kind)
        return change(result) if kernels and kind == TensorType.Q5_K else result

    monkeypatch.setattr(selection, "trial", trial)


def test_a_slow_start_up_timing_changes_no_bit(quantised, caplog, monkeypatch):
    usual, taken = load_and_measure(quantised("Q5_K_M"), caplog)
    with_trials(monkeypatch, lambda trial: replace(trial, seconds=1000 * trial.seconds))
    disturbed, also_taken = load_and_measure(quantised("Q5_K_M"), caplog)
    assert taken == also_taken > 0
    assert np.array_equal(logits_of(disturbed), logits_of(usual))


def test_a_type_that_gives_wrong_results_is_named_and_never_used(quantised, caplog, monkeypatch):
    with_trials(monkeypatch, lambda trial: replace(trial, output=1.2 * trial.output))
    loaded, taken = load_and_measure(quantised("Q5_K_M"), caplog)
    assert (loaded.kernels, taken) == (None, 0)
    (warning,) = (record.message for record in caplog.records if record.levelno > logging.INFO)
    assert "wrong results for Q5_K" in warning


@pytest.mark.parametrize("kind", backend.TYPES, ids=lambda kind: kind.name)
def test_every_type_passes_the_start_up_check(kind):
    assert selection._cost(selection.fastest_kernels(), kind) < math.inf


def test_codebook_weights_are_the_first_to_stay_in_their_file(quantised, caplog, monkeypatch):
    path = quantised("IQ3_S", tied=True)
    packed, everything = load_and_measure(path, caplog)
    monkeypatch.setattr(selection, "available_memory", lambda: path.stat().st_size)
    partly, some = load_and_measure(path, caplog)
    assert 0 < some < everything / 2
    assert np.array_equal(logits_of(partly), logits_of(packed))


def test_weights_that_would_not_fit_stay_in_their_file_and_give_the_same_bits(quantised, caplog, monkeypatch):
    path, logits = quantised("Q4_K_M", tied=True), []
    for room, packed in ((2, True), (1, False)):
        monkeypatch.setattr(selection, "available_memory", lambda room=room: room * path.stat().st_size)
        loaded, taken = load_and_measure(path, caplog)
        assert bool(taken) == packed != ("enough memory" in caplog.text)
        logits.append(logits_of(loaded))
    assert np.array_equal(*logits)


@pytest.mark.parametrize(
    ("owner", "name", "value", "phrase"),
    [
        (backend, "LIBRARIES", Path("nowhere"), "install a C compiler"),
        (backend.platform, "machine", lambda: "riscv64", "this CPU lacks"),
        (backend, "source_stamp", lambda _: 1, "built from other sources"),
        (selection, "_cost", lambda *_: math.inf, "wrong results"),
        (bindings, "backend_api_version", lambda: 4, "llama.cpp has 4"),
    ],
)
def test_without_our_kernels_everything_works_and_one_line_says_why(
    tiny, plain, monkeypatch, caplog, owner, name, value, phrase
):
    monkeypatch.setattr(owner, name, value)
    if owner is not selection:
        monkeypatch.setattr(selection, "_backend", backend.Backend)
    monkeypatch.setattr(selection, "fastest_kernels", cache(selection.fastest_kernels.__wrapped__))
    with Engine(tiny.target, tiny.good, threads=1) as engine:
        assert engine.kernels == "stock"
        options = {"temperature": 0, "max_tokens": 20}
        assert engine.generate(PROMPT, **options).tokens == plain.generate(PROMPT, **options).tokens
    (record,) = caplog.records
    assert phrase in record.message
