"""A block drafter's file that would abort llama.cpp is refused."""

import numpy as np
import pytest

from eagle3_convert import Eagle3Error
from eagle3_gguf import Engine
from tests.support import block_variants
from tests.support.block_drafters import converted
from tests.support.gguf_files import edit_gguf, read_gguf


@pytest.mark.parametrize(
    ("kind", "key", "value", "phrase"),
    [
        ("speculators", "dflash.block_size", None, "block_size"),
        ("speculators", "dflash.block_size", 1, "block_size"),
        ("speculators", "tokenizer.ggml.mask_token_id", None, "mask_token_id"),
        ("speculators", "dflash.target_layers", [2, 4, 9], "another target"),
        ("speculators", "dflash.sample_from_anchor", 1, "sample_from_anchor"),
        ("speculators", "dflash.attention.value_length", 32, "lengths differ"),
        ("speculators", "dflash.expert_count", 4, "expert_count"),
        ("speculators", "dflash.rope.dimension_sections", [99, 0, 0, 0], "RoPE"),
        ("speculators", "dflash.attention.kv_lora_rank", 32, "Mistral Large 4"),
        ("sliding", "dflash.attention.rope_pattern", 0, "RoPE"),
        ("sliding", "dflash.rope.dimension_count_swa", 7, "dimension_count_swa"),
        ("v4.1", "dflash.attention.value_length_swa", 16, "value_length_swa"),
        ("sliding", "dflash.attention.sliding_window_pattern", [False] * 2, "sliding_window_pattern"),
        ("v4.1", "dflash.hyper_connection.count", 2, "hyper-connections"),
        ("v4.1", "dflash.hyper_connection.sinkhorn_iterations", 0, "Sinkhorn"),
        ("v4.1", "dflash.attention.sliding_window", 0, "window"),
        ("v4.1", "dflash.attention.output_group_count", 0, "groups"),
        ("v4.1", "dflash.expert_used_count", 5, "experts"),
        ("v4.1", "dflash.rope.dimension_count", 1024, "RoPE"),
    ],
)
def test_a_file_that_would_abort_llama_cpp(tiny, block_files, tmp_path, kind, key, value, phrase):
    path = block_files[kind][1]
    experts = {name: None for name in read_gguf(path)[1] if name.endswith("_exps.weight")}
    with pytest.raises(Eagle3Error, match=phrase):
        Engine(tiny.target, edit_gguf(path, tmp_path / "bad.gguf", {key: value}, experts))


@pytest.mark.parametrize(
    ("kind", "fields", "tensors", "phrase"),
    [
        ("dflash2", {"dflash.selector_top_k": 8}, {}, "selector_top_k"),
        ("dflash2", {"dflash.block_size": None}, {}, "block_size"),
        ("dflash2", {}, {"blk.0.ffn_conv_base": np.ones((2, 2, 64), np.float16)}, "ffn_conv_base is not F32"),
        ("dflash2", {"dflash.attention.kv_lora_rank": 32}, {}, "variant that is not supported"),
        ("lilicorr", {"lilicorr.candidate_topk": "4"}, {}, "candidate_topk"),
        ("lilicorr", {"lilicorr.vector_eps": -1.0}, {}, "vector_eps"),
        ("lilicorr", {}, {"lilicorr.slot_embedding.weight": np.ones((4, 32), np.float16)}, "not F32"),
        ("lfm2", {}, {"joint_proj.weight": np.ones((96, 128), np.float32)}, "recurrent Markov head"),
        ("lfm2", {"dflash.attention.key_length_mla": 64}, {}, "latent attention"),
        ("mistral", {"dflash.attention.value_length": 64}, {}, "kv_lora_rank"),
        ("mistral", {"dflash.attention.head_count_kv": 2}, {}, "one KV head"),
        ("mistral", {"dflash.attention.key_length_mla": 32}, {}, "key_length_mla"),
        ("mistral", {"dflash.block_size": 1}, {}, "block_size"),
    ],
)
def test_a_variant_that_would_abort_llama_cpp(tiny, variant_files, tmp_path, kind, fields, tensors, phrase):
    with pytest.raises(Eagle3Error, match=phrase):
        Engine(tiny.target, edit_gguf(variant_files[kind][1], tmp_path / "bad.gguf", fields, tensors))


def test_convolutions_that_overflow_llama_cpps_graph(tiny, tmp_path):
    checkpoint = block_variants.lilicorr(tiny.model, kernel=8, block_size=8, num_hidden_layers=5)
    with pytest.raises(Eagle3Error, match="conv_kernel_size of 8"):
        Engine(tiny.target, converted(checkpoint, tiny.target, tmp_path)[1])
