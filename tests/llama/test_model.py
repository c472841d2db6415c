"""A model loads from one file or several, and files that cannot run are refused."""

import os
import signal

import pytest

from eagle3_gguf import Eagle3Error, Engine
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.process.llama_log import logger
from tests.support.decoders import open_model
from tests.support.gguf_files import edit_gguf, read_gguf


def test_ctrl_c_during_a_load_is_not_lost_in_the_log_callback(tiny, monkeypatch):
    monkeypatch.setattr(logger, "debug", lambda *_: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        LlamaModel(tiny.target)


def test_tokens_that_differ_only_after_a_zero_byte_are_refused(tiny, tmp_path):
    tokens = [*read_gguf(tiny.good)[0]["tokenizer.ggml.tokens"][:-1], "a\0b"]
    with pytest.raises(Eagle3Error, match="repeats a token"):
        open_model(edit_gguf(tiny.good, tmp_path / "zero.gguf", {"tokenizer.ggml.tokens": tokens}))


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
