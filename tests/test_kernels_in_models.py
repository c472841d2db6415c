"""Whole models on our kernels, against llama.cpp's."""

import json
import logging
import math
import re
import shutil
from functools import cache
from pathlib import Path

import llama_cpp
import numpy as np
import pytest
from gguf import GGMLQuantizationType as TensorType
from scipy.special import log_softmax

import tiny_models
from draft_trace import relative_error, trace_drafts
from eagle3_gguf import Engine
from eagle3_gguf.bench.prompts import BUNDLED_PROMPTS
from eagle3_gguf.drafters.eagle3.context import Eagle3Context
from eagle3_gguf.ggml import bindings
from eagle3_gguf.kernels import backend, selection
from eagle3_gguf.llama import model
from eagle3_gguf.llama.batch import Batch
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.llama.target_context import TargetContext
from eagle3_gguf.models.conversion import convert
from eagle3_gguf.text.prompt_files import read_prompts
from support import PROMPT, decode_all, run_cli
from systems import needs_kernels

pytestmark = needs_kernels

TOKENS = list(range(5, 75))


@pytest.fixture(scope="module")
def quantised(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quantised")

    def make(kind, tied=False):
        path = folder / f"{kind}-{tied}.gguf"
        if not path.exists():
            sizes = {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 301}  # a head of odd height
            checkpoint = tiny_models.target(tie_word_embeddings=tied, **sizes).save(folder / str(tied))
            convert(f"{checkpoint}:{kind}", None, path, None)
        return path

    return make


def load(path, caplog, **options):
    """The model, and the megabytes of it in our buffer."""
    caplog.clear()
    with caplog.at_level(logging.DEBUG, "eagle3_gguf"):
        loaded = LlamaModel(path, 0, **options)
    return loaded, sum(map(float, re.findall(r"EAGLE3 model buffer size = +([\d.]+) MiB", caplog.text)))


def logits_of(loaded, tokens=TOKENS, threads=1):
    with TargetContext(loaded, cells=len(tokens), outputs=len(tokens), threads=threads) as context:
        return decode_all(context, tokens)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0", "Q5_0", "Q4_K_M", "Q5_K_M"])
def test_every_matrix_is_ours_and_logits_match_stock_with_and_without_mmap(quantised, caplog, kind, tied):
    path = quantised(kind, tied)
    (stock, nothing), (mapped, taken), (read, also_taken) = (
        load(path, caplog, **options) for options in ({"stock_kernels": True}, {}, {"mmap": False})
    )
    matrices = {name: t.end - t.offset for name, t in stock.header.tensors.items() if len(t.shape) == 2}
    expected = sum(size for name, size in matrices.items() if tied or name != "token_embd.weight")
    assert nothing == 0
    assert taken == also_taken == pytest.approx(expected / 2**20, abs=0.015)  # a tied table is held once
    ours = logits_of(mapped)
    assert np.array_equal(ours, logits_of(read))
    assert relative_error(ours, logits_of(stock)) < (0.15 if tied else 0.1)


def test_other_types_stay_with_llama_cpp(quantised, caplog):
    mixed, taken = load(quantised("IQ4_NL"), caplog)
    assert 0 < taken < 0.5
    assert (
        relative_error(logits_of(mixed), logits_of(LlamaModel(quantised("IQ4_NL"), stock_kernels=True))) < 0.1
    )


def test_attention_that_we_do_not_cover_stays_with_llama_cpp(tmp_path):
    path = convert(tiny_models.target(head_dim=24).save(tmp_path), None, tmp_path, "f32").output
    assert relative_error(logits_of(LlamaModel(path)), logits_of(LlamaModel(path, stock_kernels=True))) < 0.01


def test_a_tokens_logits_are_the_same_in_any_batch_on_any_threads(smollm):
    tokens = smollm.tokenize(read_prompts(BUNDLED_PROMPTS)[12].prompt)
    with LlamaModel(smollm.model_path) as loaded:
        together = logits_of(loaded, tokens, threads=2)
        context, start = TargetContext(loaded, cells=256, outputs=64, threads=3), 0
        for count in (50, 1, 2, 3, 4, 5, 9, 46, 1, 7, 1, 4):  # across the first chunk's end
            assert np.array_equal(
                decode_all(context, tokens[start : start + count], start), together[start:][:count]
            )
            start += count


def test_perplexity_is_within_half_a_percent_of_stock(smollm, llama_sources):
    text = " ".join((llama_sources / "LICENSE").read_text("utf-8").split()) + (
        llama_sources / "CONTRIBUTING.md"
    ).read_text("utf-8")
    tokens = smollm.tokenize(text, raw=True)[:2048]

    def perplexity(stock_kernels):
        with LlamaModel(smollm.model_path, stock_kernels=stock_kernels) as loaded:
            losses = [
                -log_softmax(logits_of(loaded, piece, smollm.threads), axis=1)[range(255), piece[1:]]
                for piece in np.reshape(tokens, (-1, 256)).tolist()
            ]
        return math.exp(np.mean(losses))

    assert perplexity(False) == pytest.approx(perplexity(True), rel=0.005)


def test_a_drafter_borrows_a_packed_embedding_and_tied_head(quantised, tmp_path):
    checkpoint = tiny_models.Checkpoint({"hidden_size": 256, "vocab_size": 301}, {})
    drafter = tiny_models.drafter(checkpoint, head=False).save(tmp_path / "drafter")
    ours, stock = (
        trace_drafts(quantised("Q4_K_M", True), drafter, PROMPT, stock_kernels=s) for s in (False, True)
    )
    assert ours.tokens == stock.tokens
    for length, logits in ours.drafts.items():
        assert relative_error(logits[0], stock.drafts[length][0]) < 0.2


def test_a_stock_drafter_can_borrow_from_a_target_on_our_kernels(quantised, tmp_path):
    target = quantised("Q8_0", True)
    checkpoint = tiny_models.drafter(
        tiny_models.Checkpoint({"hidden_size": 256, "vocab_size": 301}, {}), head=False
    )
    drafter = LlamaModel(
        convert(checkpoint.save(tmp_path), target, tmp_path, "f32").output, stock_kernels=True
    )

    def first_draft(stock_kernels):
        context = Eagle3Context(
            drafter, TargetContext(LlamaModel(target, stock_kernels=stock_kernels), cells=8), cells=8
        )
        context.decode(Batch([40], [0], [[0]], [True]), np.ones((1, 256), np.float32))
        return context.logits(0)

    assert relative_error(first_draft(False), first_draft(True)) < 0.05


def test_stock_models_are_untouched_by_the_backend_in_their_process(quantised):
    path, options = quantised("Q4_K_M"), {"temperature": 1.0, "seed": 1, "max_tokens": 40}
    alone = run_cli(
        "generate", "Hi", "-m", path, "--stock-kernels", "--temp", 1, "--seed", 1, "-n", 40, "--json"
    )
    with Engine(path) as ours, Engine(path, stock_kernels=True) as stock:
        assert (ours.kernels in selection.variants(), stock.kernels) == (True, "stock")
        ours.generate("Hi", **options)
        assert stock.generate("Hi", **options).tokens == json.loads(alone.stdout)["tokens"]
        outsider = llama_cpp.Llama(str(path), n_ctx=128, logits_all=True, flash_attn=True, verbose=False)
        outsider.eval(TOKENS)
    assert np.array_equal(outsider.scores[: len(TOKENS)], logits_of(LlamaModel(path, stock_kernels=True)))


@pytest.mark.skipif(not Path("/proc/self/smaps").exists(), reason="reads Linux's memory map")
def test_the_files_pages_are_released_after_packing(smollm, tmp_path):
    path = shutil.copy(smollm.model_path, tmp_path / "copy.gguf")

    def resident_share(**options):
        with LlamaModel(path, **options) as loaded, TargetContext(loaded, cells=8):
            sizes = re.findall(
                rf"{re.escape(str(path))}\n(?:.*\n)*?Rss: +(\d+)", Path("/proc/self/smaps").read_text()
            )
        return 1024 * sum(map(int, sizes)) / path.stat().st_size

    assert resident_share() < 0.1 < 0.9 < resident_share(stock_kernels=True)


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
    loaded, taken = load(quantised("Q4_K_M"), caplog)
    q6_k = sum(t.end - t.offset for t in loaded.header.tensors.values() if t.type == TensorType.Q6_K)
    assert taken == pytest.approx(q6_k / 2**20, abs=0.015)
    assert (
        relative_error(logits_of(loaded), logits_of(LlamaModel(quantised("Q4_K_M"), stock_kernels=True)))
        < 0.1
    )


def test_weights_that_would_not_fit_stay_in_their_file(quantised, caplog, monkeypatch):
    monkeypatch.setattr(model, "types_to_take", selection.types_to_take)
    monkeypatch.setattr(selection, "_cost", lambda *_: 0.5)
    for share, packed in ((2, True), (1, False)):
        monkeypatch.setattr(
            selection, "available_memory", lambda s=share: s * quantised("Q8_0").stat().st_size
        )
        assert bool(load(quantised("Q8_0"), caplog)[1]) == packed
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
