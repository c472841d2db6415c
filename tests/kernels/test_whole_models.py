"""Whole models give the same results on our kernels as on llama.cpp's."""

import json
import math
import re
import shutil
from pathlib import Path

import llama_cpp
import numpy as np
import pytest
from gguf import dequantize
from scipy.special import log_softmax

from eagle3_gguf import Engine
from eagle3_gguf.bench.prompts import BUNDLED_PROMPTS
from eagle3_gguf.drafters.eagle3.context import Eagle3Context
from eagle3_gguf.kernels import selection
from eagle3_gguf.llama.batch import Batch
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.llama.target_context import TargetContext
from eagle3_gguf.models.conversion import convert
from eagle3_gguf.models.defaults import TARGET_OF_LONE_DRAFTER
from eagle3_gguf.text.prompt_files import read_prompts
from tests.support import tiny_models
from tests.support.commands import run_cli
from tests.support.decoders import open_model
from tests.support.draft_trace import relative_error, trace_drafts
from tests.support.generation import decode_all
from tests.support.gguf_files import edit_gguf, read_gguf
from tests.support.packed_models import TOKENS, load_and_measure, logits_of
from tests.support.prompts import PROMPT
from tests.support.systems import needs_kernels

pytestmark = needs_kernels


@pytest.mark.parametrize(
    ("kind", "tied", "width"),
    [
        *(
            (kind, False, 256)
            for kind in ("Q4_0", "Q4_1", "Q5_0", "Q2_K", "Q3_K_M", "Q4_K_M", "Q5_K_M", "IQ4_XS", "IQ3_S")
        ),
        *((kind, True, 256) for kind in ("F16", "BF16", "Q8_0", "Q4_K_M")),
        # Where 256 does not divide the rows, llama.cpp writes Q5_1 and IQ4_NL instead.
        *((kind, False, 320) for kind in ("Q5_K_M", "IQ4_XS")),
    ],
)
def test_every_matrix_is_ours_and_logits_match_stock(quantised, caplog, kind, tied, width):
    path = quantised(kind, tied, width)
    (stock, nothing), (mapped, taken), (read, also_taken) = (
        load_and_measure(path, caplog, **options)
        for options in ({"stock_kernels": True}, {}, {"mmap": False})
    )
    matrices = {name: t.end - t.offset for name, t in stock.header.tensors.items() if len(t.shape) == 2}
    expected = sum(size for name, size in matrices.items() if tied or name != "token_embd.weight")
    assert nothing == 0
    assert taken == also_taken == pytest.approx(expected / 2**20, abs=0.015)  # a tied table is held once
    ours = logits_of(mapped)
    assert np.array_equal(ours, logits_of(read))
    assert relative_error(ours, logits_of(stock)) < (0.15 if tied else 0.1)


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


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Q8_0", "F16", "Q5_K_M", "IQ4_XS", "Q2_K"])
def test_perplexity_matches_stock_and_rounding_adds_no_more_error(smollm, llama_sources, tmp_path, kind):
    path = convert(f"{TARGET_OF_LONE_DRAFTER}:{kind}", None, tmp_path, None).output
    text = " ".join((llama_sources / "LICENSE").read_text("utf-8").split()) + (
        llama_sources / "CONTRIBUTING.md"
    ).read_text("utf-8")
    pieces = np.reshape(smollm.tokenize(text, raw=True)[:1024], (-1, 256))
    floats = {name: dequantize(each.data, each.tensor_type) for name, each in read_gguf(path)[1].items()}
    unrounded = edit_gguf(path, tmp_path / "floats.gguf", tensors=floats)

    def log_probabilities(path, stock_kernels):
        with LlamaModel(path, stock_kernels=stock_kernels) as loaded:
            rows = [logits_of(loaded, piece, smollm.threads)[:-1] for piece in pieces.tolist()]
        return log_softmax(np.concatenate(rows), axis=1)

    def perplexity(rows):
        return math.exp(-rows[range(len(rows)), pieces[:, 1:].ravel()].mean())

    def divergence(rows):
        return (np.exp(exact) * (exact - rows)).sum(axis=1).mean()

    ours, stock, exact = (
        log_probabilities(*each) for each in ((path, False), (path, True), (unrounded, True))
    )
    # Both round their inputs, which gives the ratio of perplexities a standard error of 0.6% on this text.
    assert perplexity(ours) == pytest.approx(perplexity(stock), rel=0.02)
    assert divergence(ours) < 1.2 * divergence(stock) + 1e-4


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
    drafter = open_model(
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

    def resident_fraction(**options):
        with LlamaModel(path, **options) as loaded, TargetContext(loaded, cells=8):
            sizes = re.findall(
                rf"{re.escape(str(path))}\n(?:.*\n)*?Rss: +(\d+)", Path("/proc/self/smaps").read_text()
            )
        return 1024 * sum(map(int, sizes)) / path.stat().st_size

    assert resident_fraction() < 0.1 < 0.9 < resident_fraction(stock_kernels=True)
