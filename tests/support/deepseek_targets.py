"""Writes tiny DeepSeek-V4 and V4.1 targets, made like those of architectures.py.

Their window and their indexers' choices are so small that a short answer outgrows them.
"""

import numpy as np

from tests.support.architectures import EXPERTS, random_layers, random_tensors, shared_parts
from tests.support.gguf_files import write_gguf

ROUTING = {"expert_count": 4, "expert_used_count": 2, "expert_feed_forward_length": 32}
ROUTING |= {"expert_shared_count": 1, "expert_weights_scale": 1.0, "expert_weights_norm": True}
SHARED_EXPERT = {"ffn_gate_shexp": [32, 64], "ffn_up_shexp": [32, 64], "ffn_down_shexp": [64, 32]}
ROUTER_BIAS = {"exp_probs_b.bias": [4]}

# With few heads, scores would tie at zero. llama.cpp rotates an indexer's keys in blocks of 64.
INDEXING = {
    "attention.indexer.head_count": 16,
    "attention.indexer.key_length": 64,
    "attention.indexer.top_k": 8,
}
INDEXER_QUERIES = {"indexer.attn_q_b": [16 * 64, 32], "indexer.proj": [16, 64]}

STREAMS = {
    "hyper_connection.count": 4,
    "hyper_connection.sinkhorn_iterations": 20,
    "hyper_connection.epsilon": 1e-6,
}
STREAM_MIXERS = {
    f"hc_{part}_{name}": shape
    for part in ("attn", "ffn")
    for name, shape in {"fn": [24, 4 * 64], "base": [24], "scale": [3]}.items()
}
STREAM_MERGER = {"output_hc_fn": [4, 4 * 64], "output_hc_base": [4], "output_hc_scale": [1]}

_SETTINGS = ROUTING | INDEXING | STREAMS
_SETTINGS |= {
    "attention.head_count_kv": 1,
    "attention.key_length": 32,
    "attention.value_length": 32,
    "attention.q_lora_rank": 32,
    "attention.output_group_count": 2,
    "attention.output_lora_rank": 32,
    "attention.sliding_window": 16,
    "attention.compress_rope_freq_base": 20000.0,
    "rope.dimension_count": 8,
    "expert_gating_func": 4,  # the root of softplus
    "swiglu_clamp_exp": 10.0,
    "hash_layer_count": 0,
}

WINDOWED = {"attn_q_a": [32, 64], "attn_q_a_norm": [32], "attn_q_b": [128, 32], "attn_sinks": [4]}
WINDOWED |= {
    "attn_kv": [32, 64],
    "attn_kv_a_norm": [32],
    "attn_output_a": [64, 64],
    "attn_output_b": [64, 64],
}
WINDOWED |= STREAM_MIXERS | EXPERTS | SHARED_EXPERT | ROUTER_BIAS | {"ffn_norm": [64]}


def _compressor(owner, size, ratio):
    width = 2 * size if ratio == 4 else size  # groups of four overlap
    shapes = {"kv": [width, 64], "gate": [width, 64], "ape": [ratio, width], "norm": [size]}
    return {f"{owner}_compressor_{name}": shape for name, shape in shapes.items()}


_BY_4 = WINDOWED | _compressor("attn", 32, 4) | _compressor("indexer", 64, 4) | INDEXER_QUERIES
_BY_128 = WINDOWED | _compressor("attn", 32, 128)

# In V4.1, a compressed layer borrows the keys and the choice of the last layer that made any.
_CHOOSING = WINDOWED | INDEXER_QUERIES
_SOURCE_BY_1 = _CHOOSING | {"attn_compressor_kv": [32, 64], "attn_compressor_norm": [32]}
_SOURCE_BY_1 |= {"indexer.attn_k": [64, 32], "indexer.k_norm": [64]}
_SOURCE_BY_2 = _SOURCE_BY_1 | {"attn_compressor_gate": [32, 64]}

# Each architecture has its settings and its layers.
DEEPSEEKS = {
    "deepseek41": (
        _SETTINGS
        | {
            "attention.compress_ratios": [0, 0, 2, 2, 2, 1, 1, 1],
            "attention.kv_source_layers": [2, 5],
            "attention.indexer.source_layers": [2, 4, 5, 7],
        },
        [WINDOWED, WINDOWED, _SOURCE_BY_2, WINDOWED, _CHOOSING, _SOURCE_BY_1, WINDOWED, _CHOOSING],
    ),
    "deepseek4": (
        _SETTINGS | {"attention.compress_ratios": [0, 0, *[4, 128] * 3], "embedding_length_out": 4 * 64},
        [WINDOWED, WINDOWED, *[_BY_4, _BY_128] * 3],
    ),
}


def make_deepseek_target(architecture, tiny, folder):
    settings, layers = DEEPSEEKS[architecture]
    fields, tensors = shared_parts(architecture, settings, tiny)
    random = np.random.default_rng(0)
    tensors |= random_layers(random, layers, strength=0.1)
    if architecture == "deepseek4":
        tensors |= random_tensors(random, STREAM_MERGER)
    return write_gguf(folder / f"{architecture}.gguf", fields, tensors)
