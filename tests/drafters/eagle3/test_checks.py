"""An EAGLE-3 file that would abort llama.cpp, or read stray memory, is refused."""

import numpy as np
import pytest

from eagle3_gguf import Eagle3Error, Engine
from tests.support import tiny_models
from tests.support.gguf_files import edit_gguf, read_gguf


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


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
