"""An assistant that would abort llama.cpp, or that reads another KV cache than its target's, is refused."""

import numpy as np
import pytest

from eagle3_gguf import Eagle3Error, Engine
from tests.support.gguf_files import edit_gguf


@pytest.mark.parametrize(
    ("key", "value", "phrase"),
    [
        ("nextn_predict_layers", 4, "nextn_predict_layers"),
        ("nextn_predict_layers", 2, "nextn_predict_layers"),
        ("embedding_length_out", None, "embedding_length_out"),
        ("classifier.activation", "other", "classifier.activation"),
        ("pooling_type", 1, "pooling_type"),
        ("expert_count", 4, "expert_count"),
        ("attention.causal", False, "not causal"),
        ("attention.sliding_window", 0, "sliding_window is 0"),
        ("attention.sliding_window", 17, "window of 17, not 16"),
        ("attention.sliding_window_pattern", [False] * 3, "both sliding-window and full"),
        ("attention.sliding_window_pattern", [True, False], "sliding_window_pattern"),
        ("attention.head_count", 0, "heads"),
        ("attention.head_count_kv", [3, 3, 1], "4 heads don't divide by 3"),
        ("attention.head_count_kv", [2, 2, 2], "full attention over 2 KV heads of 128, not"),
        ("attention.head_count_kv", [4, 2, 1], "sliding-window attention over 4 KV heads"),
        ("attention.value_length_swa", 32, "lengths differ"),
        ("rope.dimension_count_swa", 7, "RoPE covers 7"),
        ("rope.dimension_count_swa", None, "RoPE covers 128"),
        ("rope.dimension_count", 256, "RoPE covers 256"),
    ],
)
def test_a_bad_setting(gemma, tmp_path, key, value, phrase):
    with pytest.raises(Eagle3Error, match=phrase):
        Engine(
            gemma.target,
            edit_gguf(gemma.assistant, tmp_path / "bad.gguf", {f"gemma4-assistant.{key}": value}),
        )


def test_a_norm_of_the_wrong_type(gemma, tmp_path):
    tensors = {"blk.0.layer_output_scale.weight": np.ones(1, np.float16)}
    with pytest.raises(Eagle3Error, match="wrong type"):
        Engine(gemma.target, edit_gguf(gemma.assistant, tmp_path / "bad.gguf", tensors=tensors))


def test_another_target_or_none(tiny, gemma):
    with pytest.raises(Eagle3Error, match="drafts for Gemma 4, not for a llama model"):
        Engine(tiny.target, gemma.assistant)
    with pytest.raises(Eagle3Error, match="is a drafter, not a target"):
        Engine(gemma.assistant)
