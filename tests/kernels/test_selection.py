"""Weights are left to llama.cpp where our kernels are slower, wrong, too large or missing."""

import logging
import math
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import pytest
from gguf import GGMLQuantizationType as TensorType

from eagle3_convert.readers.gguf_header import read_header
from eagle3_gguf import Engine
from eagle3_gguf.ggml import bindings
from eagle3_gguf.kernels import backend, selection
from eagle3_gguf.llama import model
from eagle3_gguf.llama.model import LlamaModel
from scripts.compare_plain import compare
from tests.support.draft_trace import relative_error
from tests.support.generation import greedy
from tests.support.packed_models import load_and_measure, logits_of, packed_megabytes
from tests.support.prompts import PROMPT
from tests.support.systems import needs_kernels

pytestmark = needs_kernels


@pytest.mark.parametrize("fault", ["slower", "wrong"])
def test_a_type_is_declined_where_it_measures_slower_or_wrong(quantised, caplog, monkeypatch, fault):
    selection.fastest_kernels()
    measured = selection.trial

    def trial(kernels, kind):
        faulty = kernels is not None and kind == TensorType.Q4_K
        seconds = 1.1 if faulty and fault == "slower" else 0.5 if kernels else 1
        return selection.Trial(
            seconds, measured(kernels, kind).output * (1.2 if faulty and fault == "wrong" else 1)
        )

    monkeypatch.setattr(selection, "trial", trial)
    monkeypatch.setattr(model, "types_to_take", selection.types_to_take)
    loaded, taken = load_and_measure(quantised("Q4_K_M"), caplog)
    q6_k = sum(t.end - t.offset for t in loaded.header.tensors.values() if t.type == TensorType.Q6_K)
    assert taken == pytest.approx(q6_k / 2**20, abs=0.015)
    assert (
        relative_error(logits_of(loaded), logits_of(LlamaModel(quantised("Q4_K_M"), stock_kernels=True)))
        < 0.1
    )


@pytest.mark.parametrize(
    "slower", [(), (TensorType.Q4_K,), (TensorType.Q4_K, TensorType.Q6_K)], ids=["none", "one", "all"]
)
def test_an_engine_leaves_slower_types_to_llama_cpp_and_still_names_our_kernels(
    quantised, caplog, monkeypatch, slower
):
    """The real selection runs on injected timings. Only if no type is slower are the logits exact."""
    path, measured = quantised("Q4_K_M"), selection.trial

    def trial(kernels, kind):
        seconds = 1.0 if kernels is None else 1.1 if kind in slower else 0.5
        return selection.Trial(seconds, measured(kernels, kind).output)

    monkeypatch.setattr(selection, "trial", trial)
    monkeypatch.setattr(model, "types_to_take", selection.types_to_take)
    monkeypatch.setattr(model, "fastest_kernels", selection.choose_kernels)
    with ExitStack() as stack:
        with caplog.at_level(logging.DEBUG, "eagle3_gguf"):
            engine = stack.enter_context(Engine(path, threads=1))
        packed = sum(
            tensor.end - tensor.offset
            for name, tensor in read_header(path).tensors.items()
            if len(tensor.shape) == 2 and name != "token_embd.weight" and tensor.type not in slower
        )
        assert packed_megabytes(caplog.text) == pytest.approx(packed / 2**20, abs=0.015)
        assert engine.kernels in selection.variants()
        assert [record.message for record in caplog.records if record.levelno > logging.INFO] == []

        plain = stack.enter_context(Engine(path, no_draft=True, threads=1))
        assert greedy(engine, PROMPT * 3).stats.draft_n > 0
        result = compare(engine, plain, PROMPT * 3, temperature=0, max_tokens=60)
    assert result.rounding < 0.5 if slower else result.rounding == 0


def test_weights_that_would_not_fit_stay_in_their_file(quantised, caplog, monkeypatch):
    monkeypatch.setattr(model, "types_to_take", selection.types_to_take)
    monkeypatch.setattr(selection, "_cost", lambda *_: 0.5)
    for share, packed in ((2, True), (1, False)):
        monkeypatch.setattr(
            selection, "available_memory", lambda s=share: s * quantised("Q8_0").stat().st_size
        )
        assert bool(load_and_measure(quantised("Q8_0"), caplog)[1]) == packed
        assert ("enough memory" in caplog.text) != packed


@pytest.mark.parametrize(
    ("owner", "name", "value", "phrase"),
    [
        (backend, "LIBRARIES", Path("nowhere"), "install a C compiler"),
        (backend.platform, "machine", lambda: "riscv64", "this CPU lacks"),
        (backend, "source_stamp", lambda _: 1, "built from other sources"),
        (selection, "_cost", lambda *_: math.inf, "wrong results"),
        (bindings, "backend_api_version", lambda: 4, "this engine 4"),
    ],
)
def test_without_our_kernels_everything_works_and_one_line_says_why(
    tiny, plain, monkeypatch, caplog, owner, name, value, phrase
):
    monkeypatch.setattr(owner, name, value)
    if owner is not selection:
        monkeypatch.setattr(selection, "_backend", backend.Backend)
    monkeypatch.setattr(model, "fastest_kernels", cache(selection.fastest_kernels.__wrapped__))
    with Engine(tiny.target, tiny.good, threads=1) as engine:
        assert engine.kernels == "stock"
        options = {"temperature": 0, "max_tokens": 20}
        assert engine.generate(PROMPT, **options).tokens == plain.generate(PROMPT, **options).tokens
    (record,) = caplog.records
    assert phrase in record.message
