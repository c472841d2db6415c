"""Each of these would abort llama.cpp, or read stray memory, if it got through."""

import gc
import os
import signal
from itertools import permutations

import numpy as np
import pytest

import tiny_models
from eagle3_gguf import Eagle3Error, Engine
from eagle3_gguf.config.sampling import Sampling
from eagle3_gguf.drafters.eagle3.context import Eagle3Context
from eagle3_gguf.llama.batch import Batch
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.llama.sampler import Sampler
from eagle3_gguf.llama.target_context import TargetContext
from eagle3_gguf.models.quantize import quantize
from eagle3_gguf.process import library
from support import edit_gguf, read_gguf


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


def batch_of(count, token=5, lanes=(0,), output=False):
    batch = Batch()
    batch.extend([token] * count, 0, lanes, output=output)
    return batch


def open_all(tiny):
    model, drafter = LlamaModel(tiny.target), LlamaModel(tiny.good)
    target = TargetContext(model, cells=256, lanes=2, batch_size=16, outputs=4, taps=[2, 4, 5])
    return [model, drafter, target, Eagle3Context(drafter, target, cells=256, batch_size=8)]


@pytest.mark.parametrize("order", list(permutations(range(4))))
def test_closing_in_any_order_is_safe(tiny, order):
    handles = open_all(tiny)
    for index in order:
        handles[index].close()
        with pytest.raises(Eagle3Error, match="closed"):  # the draft context depends on all of them
            handles[3].decode(batch_of(1), zeros(1, 64))
    assert all(handle.closed for handle in handles)


def test_a_draft_context_keeps_what_it_borrows_alive(tiny):
    context = open_all(tiny)[3]
    gc.collect()
    context.decode(batch_of(1, output=True), np.ones((1, 64), np.float32))
    assert np.isfinite(context.logits(0)).all()


MISUSES = {
    "too many lanes": lambda t, d: TargetContext(t.model, cells=8, lanes=257),
    "more lanes than the batch": lambda t, d: TargetContext(t.model, cells=8, lanes=9, batch_size=8),
    "a negative tap": lambda t, d: TargetContext(t.model, cells=8, taps=[-1]),
    "a tap past the layers": lambda t, d: TargetContext(t.model, cells=8, taps=[9]),
    "features before a pass": lambda t, d: t.features([0]),
    "an empty batch": lambda t, d: t.decode(Batch()),
    "an oversized batch": lambda t, d: t.decode(batch_of(17)),
    "too many outputs": lambda t, d: t.decode(batch_of(5, output=True)),
    "a token past the vocabulary": lambda t, d: d.decode(batch_of(1, token=288), zeros(1, 64)),
    "a token with no lane": lambda t, d: t.decode(batch_of(1, lanes=[])),
    "a lane out of range": lambda t, d: t.decode(batch_of(1, lanes=[2])),
    "truncating a missing lane": lambda t, d: t.truncate(300, 0),
    "sharing with a missing lane": lambda t, d: t.share(0, -2, 0, 1),
    "logits of an unflagged row": lambda t, d: (t.decode(batch_of(2)), t.logits(1)),
    "sampling before a pass": lambda t, d: Sampler(t.model, Sampling(), []).draw(t, 0),
    "features of the wrong width": lambda t, d: d.encode(zeros(1, 64)),
    "an oversized encoder batch": lambda t, d: d.encode(zeros(9, 192)),
    "states of the wrong width": lambda t, d: d.decode(batch_of(1), zeros(1, 192)),
    "some outputs of a drafter": lambda t, d: d.decode(
        Batch([5, 5], [0, 1], [[0]] * 2, [False, True]), zeros(2, 64)
    ),
    "states without outputs": lambda t, d: (d.decode(batch_of(1), zeros(1, 64)), d.states([0])),
    "a target as the drafter": lambda t, d: Eagle3Context(t.model, t, cells=8),
}


@pytest.mark.parametrize("misuse", MISUSES)
def test_misuse_raises_instead_of_reaching_llama_cpp(tiny, misuse):
    *_, target, drafter = open_all(tiny)
    with pytest.raises(ValueError, match=r"\w"):
        MISUSES[misuse](target, drafter)


def test_a_full_cache_is_an_error(tiny):
    context = TargetContext(LlamaModel(tiny.target), cells=256, batch_size=256)
    context.decode(batch_of(256))
    with pytest.raises(Eagle3Error, match="Raise -c"):
        context.decode(Batch([5], [256], [[0]], [True]))


def test_ctrl_c_during_a_load_is_not_lost_in_the_log_callback(tiny, monkeypatch):
    monkeypatch.setattr(library.logger, "debug", lambda *_: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        LlamaModel(tiny.target)


def test_a_failed_quantisation_gives_llama_cpps_reason(tiny, tmp_path):
    newer = edit_gguf(tiny.target, tmp_path / "newer.gguf", architecture="llama9")
    with pytest.raises(Eagle3Error, match="llama9"):
        quantize(newer, tmp_path / "out.gguf", "Q4_K_M")


BAD_DRAFTERS = [
    ({"block_count": 0}, {}, "block_count"),
    ({"block_count": 513}, {}, "block_count"),
    ({"block_count": 2}, {}, "exactly one layer"),
    ({"attention.value_length": 32}, {}, "key and value lengths"),
    ({"attention.head_count_kv": 3}, {}, "don't divide"),
    ({"attention.head_count": 0}, {}, "no heads"),
    ({"attention.causal": False}, {}, "not causal"),
    ({"attention.layer_norm_rms_epsilon": -1.0}, {}, "epsilon"),
    ({"rope.dimension_count": 128}, {}, "RoPE covers"),
    ({"rope.scaling.type": "spiral"}, {}, "spiral"),
    ({"expert_count": 4}, {}, "expert_count"),
    ({"target_layers": None}, {}, "target_layers"),
    ({"target_layers": [1, 2, 3, 4]}, {}, "target_layers"),
    ({"target_layers": [-1, 4, 5]}, {}, "another target"),
    ({"target_layers": [2, 4, 9]}, {}, "another target"),
    ({"target_block_count": 9}, {}, "expects 9 layers"),
    ({"target_hidden_size": 32}, {"fc.weight": zeros(64, 96)}, "hidden size of 32"),
    ({}, {"d2t": np.arange(224, dtype=np.int32)}, "not I64"),
    ({}, {"d2t": np.arange(100)}, "one entry for each row"),
    ({}, {"d2t": np.arange(224) + 100}, "outside the vocabulary"),
    ({}, {"d2t": np.arange(224) - 1}, "outside the vocabulary"),
    ({}, {"d2t": None}, "reduced head"),
    ({}, {"output.weight": None}, "own head"),
    ({}, {"token_embd.weight": zeros(200, 64)}, "no row for"),
    ({}, {"output_norm.weight": zeros(64, dtype=np.float16)}, "wrong type"),
    ({}, {"fc.weight": zeros(64, 192, dtype=np.int32)}, "wrong type"),
    ({}, {"fc.weight": None}, "fc.weight"),
    ({}, {"surplus.weight": zeros(4)}, "number of tensors"),
]


@pytest.mark.parametrize(("fields", "tensors", "phrase"), BAD_DRAFTERS)
def test_a_malformed_drafter_is_refused(tiny, tmp_path, fields, tensors, phrase):
    fields = {f"eagle3.{key}": value for key, value in fields.items()}
    with pytest.raises(Eagle3Error, match=phrase):
        Engine(tiny.target, edit_gguf(tiny.random, tmp_path / "bad.gguf", fields, tensors))


@pytest.mark.parametrize("lacking", ["token_embd.weight", "output.weight"])
def test_a_narrow_drafter_cannot_borrow(tiny, tmp_path, lacking):
    folder = tiny_models.drafter(tiny.model, embedding=True, reduced=False, hidden_size=32).save(
        tmp_path / "d"
    )
    with Engine(tiny.target, f"{folder}:F32") as engine:
        drafter = edit_gguf(engine.draft_path, tmp_path / "bad.gguf", tensors={lacking: None})
    with pytest.raises(Eagle3Error, match=f"borrows {lacking}"):
        Engine(tiny.target, drafter)


def test_tokens_that_differ_only_after_a_zero_byte_are_refused(tiny, tmp_path):
    tokens = [*read_gguf(tiny.good)[0]["tokenizer.ggml.tokens"][:-1], "a\0b"]
    with pytest.raises(Eagle3Error, match="repeats a token"):
        LlamaModel(edit_gguf(tiny.good, tmp_path / "zero.gguf", {"tokenizer.ggml.tokens": tokens}))


def test_tokenizers_must_agree_but_for_a_few_renamed_tokens(tiny, tmp_path):
    tokens = read_gguf(tiny.good)[0]["tokenizer.ggml.tokens"]

    def paired_with(changed):
        return Engine(
            tiny.target, edit_gguf(tiny.good, tmp_path / "d.gguf", {"tokenizer.ggml.tokens": changed})
        )

    paired_with([*tokens[:-1], "<|tool|>"]).close()
    for changed, phrase in ((tokens[::-1], "tokenizers differ"), ([*tokens[:-1], "the"], "repeats a token")):
        with pytest.raises(Eagle3Error, match=phrase):
            paired_with(changed)


def test_a_model_that_does_not_generate_text_is_refused(tiny, tmp_path):
    with pytest.raises(Eagle3Error, match="causal language model"):
        Engine(edit_gguf(tiny.target, tmp_path / "embedder.gguf", {"llama.attention.causal": False}))


def test_a_split_target_runs_and_lends_its_tensors(tiny, plain, tmp_path):
    edit_gguf(tiny.target, tmp_path / "part.gguf", split_max_tensors=30)
    first, second, third = sorted(tmp_path.iterdir())
    with Engine(first, tiny.good, threads=1) as engine:
        options = {"temperature": 0, "max_tokens": 20}
        assert engine.generate("Hi", **options).tokens == plain.generate("Hi", **options).tokens
    with pytest.raises(Eagle3Error, match="first part"):
        Engine(second)
    third.unlink()
    with pytest.raises(Eagle3Error, match=f"{third.name}.* is missing"):
        Engine(first)
