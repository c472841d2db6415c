"""Writes tiny targets with an MTP head that is right about half the time, with no training.

The head passes the token's embedding on to the target's own output. The hidden state and the head's attention
disturb that enough for a mistake in either to change the drafts.
"""

from dataclasses import dataclass, field

import numpy as np

from tests.support.architectures import (
    ARCHITECTURES,
    ATTENTION,
    DELTA_NET,
    EXPERTS,
    GATED,
    GATED_ATTENTION,
    HEAD_NORMS,
    LAYERS,
    MAMBA2,
    MLP,
    WIDTH,
    random_layers,
    random_tensors,
    shared_parts,
)
from tests.support.deepseek_targets import (
    DEEPSEEKS,
    INDEXER_QUERIES,
    INDEXING,
    ROUTER_BIAS,
    ROUTING,
    SHARED_EXPERT,
    STREAM_MERGER,
    STREAM_MIXERS,
    STREAMS,
    WINDOWED,
)
from tests.support.gguf_files import write_gguf

_LAYER_STRENGTH, _HIDDEN_GAIN = 0.07, 0.28
_ATTENTION_GAIN = 8  # averaging over the KV cache leaves little otherwise
_HEAD = f"blk.{LAYERS}."


@dataclass
class _Design:
    """The settings and the tensors' shapes of one architecture."""

    settings: dict
    layers: list  # repeated to fill the trunk
    head: dict
    # These tensors of the head repeat one of the target's.
    copies: dict = field(default_factory=lambda: {"nextn.shared_head_norm": "output_norm"})
    outside_layers: dict = field(default_factory=dict)


_OWN_VOCABULARY = {"nextn.embed_tokens": "token_embd", "nextn.shared_head_head": "output"}
_OWN_VOCABULARY |= {"nextn.shared_head_norm": "output_norm"}
_OTHER_NORM_NAME = {"layer_output_norm": "output_norm"}

_FFN_NORM, _POST_NORM = {"ffn_norm": [64]}, {"post_attention_norm": [64]}
_ROUTING = ROUTING | {"expert_shared_feed_forward_length": 32}
_DENSE_FIRST = _ROUTING | {"leading_dense_block_count": 1, "expert_gating_func": 2}  # a sigmoid
_MIXTURE = EXPERTS | SHARED_EXPERT | ROUTER_BIAS
_WINDOWS = {"attention.sliding_window": 16, "attention.sliding_window_pattern": [False, True, True] * 3}

_QWEN = ARCHITECTURES["qwen35"][0]
_QWEN_MIXTURE = EXPERTS | SHARED_EXPERT | {"ffn_gate_inp_shexp": [64]}
_MERGED_DELTA_NET = DELTA_NET | {"ssm_ba": [8, 64]}
del _MERGED_DELTA_NET["ssm_beta"], _MERGED_DELTA_NET["ssm_alpha"]

_LATENT = {"attention.q_lora_rank": 32, "attention.kv_lora_rank": 32, "attention.head_count_kv": 1}
_LATENT |= {"attention.key_length": 40, "attention.value_length": 32, "rope.dimension_count": 8}
_LATENT |= {"attention.key_length_mla": 24, "attention.value_length_mla": 16} | _DENSE_FIRST
_MLA = {"attn_q_a": [32, 64], "attn_q_a_norm": [32], "attn_q_b": [96, 32], "attn_output": [64, 64]}
_MLA |= {"attn_kv_a_mqa": [40, 64], "attn_kv_a_norm": [32], "attn_k_b": [4, 32, 16], "attn_v_b": [4, 16, 32]}
_MLA |= _FFN_NORM
_INDEXED_MLA = _MLA | INDEXER_QUERIES | {"indexer.attn_k": [64, 64]}
_INDEXED_MLA |= {"indexer.k_norm": [64], "indexer.k_norm.bias": [64]}

_KDA_HYBRID = _LATENT | {"attention.head_count_kv": [0, 0, 0, 1] * 2 + [1], "ssm.conv_kernel": 4}
_KDA_HYBRID |= {"kda.head_dim": 16, "kda.gate_lower_bound": -0.5}
_KDA = {f"attn_{each}": [64, 64] for each in ("q", "k", "v", "output")} | _FFN_NORM
_KDA |= {f"ssm_conv1d_{each}": [64, 1, 4] for each in "qkv"}
_KDA |= {"ssm_beta": [4, 64], "ssm_dt.bias": [64], "ssm_norm": [16]}

_BAILING_KDA = _KDA | {"ssm_a": [4, 1], "ssm_f_a": [64, 64], "ssm_g_a": [64, 64]}
_BAILING_MLA = _MLA | {"attn_gate": [4, 64]}

_GLM5 = _KDA_HYBRID | INDEXING | STREAMS | {"attention.layer_norm_epsilon": 1e-6}
_GLM5 |= {"rope.dimension_count": 0, "attention.key_length": 32, "attention.indexer.kpool": 4}
_GLM5_KDA = _KDA | {"ssm_a": [4], "ssm_f_a": [16, 64], "ssm_f_b": [64, 16]}
_GLM5_KDA |= {"ssm_g_a": [16, 64], "ssm_g_b": [64, 16]}
_GLM5_MLA = _INDEXED_MLA | {"attn_kv_a_mqa": [32, 64], "attn_k_b": [4, 32, 24]}
_GLM5_MLA |= {"indexer_compressor_gate": [64, 64], "indexer_compressor_ape": [4, 64]}

_NEMOTRON = ARCHITECTURES["nemotron_h"][0] | _ROUTING
_NEMOTRON |= {"attention.head_count_kv": [0, 0, 2, 0] * 2 + [2]}
_NEMOTRON |= {"feed_forward_length": [0, MLP, 0, 0] * 2 + [MLP]}
_UNGATED_MIXTURE = dict(_MIXTURE)
del _UNGATED_MIXTURE["ffn_gate_exps"], _UNGATED_MIXTURE["ffn_gate_shexp"]

_QWEN4 = _QWEN | _ROUTING | INDEXING | {"attention.compress_ratios": [0, 0, 0, 4] * 2 + [4]}
_QWEN4 |= {"hyper_connection.count": 4, "hyper_connection.low_rank": 8}
_QWEN4_MERGER = {"norm": [4 * 64], "down": [8, 4 * 64], "up": [4 * 64, 8]}
_QWEN4_REST = _QWEN_MIXTURE | {
    f"hc_{part}_{name}": shape
    for part in ("attn", "ffn")
    for name, shape in (_QWEN4_MERGER | {"inject": [4, 4 * 64]}).items()
}
_QWEN4_ATTENTION = GATED_ATTENTION | {"indexer.q_proj": [16 * 64, 64], "indexer.k_proj": [64, 64]}
_QWEN4_ATTENTION |= {"indexer.q_norm": [64], "indexer.k_norm": [64]}

_MIMO_ATTENTION = {"attn_qkv": [128, 64], "attn_output": [64, 64], "attn_sinks": [4]} | _FFN_NORM
_STEP_ATTENTION = ATTENTION | HEAD_NORMS | _FFN_NORM | {"attn_gate": [4, 64]}


def _hybrid(recurrent, attention, rest):
    """Returns the layers and the head of a hybrid, in which every fourth layer and the head attend."""
    return [*[recurrent | rest] * 3, attention | rest], attention | rest


def _dense_first(attention, mixture=_MIXTURE, in_trunk=None):
    trunk = attention | (in_trunk or {})
    return [trunk | GATED, *[trunk | mixture] * (LAYERS - 1)], attention | mixture


_DESIGNS = {
    "qwen35": _Design(_QWEN, *_hybrid(DELTA_NET, GATED_ATTENTION, GATED | _POST_NORM)),
    "qwen35moe": _Design(_QWEN | _ROUTING, *_hybrid(DELTA_NET, GATED_ATTENTION, _QWEN_MIXTURE | _POST_NORM)),
    "qwen3next": _Design(
        _QWEN | _ROUTING, *_hybrid(_MERGED_DELTA_NET, GATED_ATTENTION, _QWEN_MIXTURE | _POST_NORM)
    ),
    "glm4moe": _Design(_DENSE_FIRST, *_dense_first(ATTENTION | HEAD_NORMS | _POST_NORM), _OWN_VOCABULARY),
    "deepseek2": _Design(_LATENT, *_dense_first(_MLA), _OWN_VOCABULARY),
    "deepseek4": _Design(
        DEEPSEEKS["deepseek4"][0] | {"attention.compress_ratios": [0, 0, *[4, 128] * 3, 0]},
        DEEPSEEKS["deepseek4"][1],
        WINDOWED,
        outside_layers=STREAM_MERGER,
    ),
    "deepseek32": _Design(_LATENT | INDEXING, *_dense_first(_INDEXED_MLA)),
    "glm-dsa": _Design(_LATENT | INDEXING, *_dense_first(_INDEXED_MLA)),
    "xing4_0": _Design(_LATENT | STREAMS, *_dense_first(_MLA, in_trunk=STREAM_MIXERS)),
    "cohere2moe": _Design(
        _DENSE_FIRST | _WINDOWS | {"logit_scale": 1.0}, *_dense_first(ATTENTION, EXPERTS | SHARED_EXPERT)
    ),
    "hy_v3": _Design(_ROUTING, *_dense_first(ATTENTION | HEAD_NORMS | _FFN_NORM, EXPERTS | SHARED_EXPERT)),
    "mellum": _Design(
        _ROUTING | _WINDOWS,
        [ATTENTION | HEAD_NORMS | EXPERTS | _FFN_NORM],
        ATTENTION | HEAD_NORMS | EXPERTS | _FFN_NORM,
    ),
    "mimo2": _Design(
        _ROUTING | _WINDOWS,
        [_MIMO_ATTENTION | EXPERTS | ROUTER_BIAS],
        _MIMO_ATTENTION | GATED,
        _OTHER_NORM_NAME,
    ),
    "step35": _Design(_ROUTING | _WINDOWS, [_STEP_ATTENTION | _MIXTURE], _STEP_ATTENTION | GATED),
    "nemotron_h_moe": _Design(
        _NEMOTRON, [MAMBA2, _UNGATED_MIXTURE, ATTENTION, MAMBA2], ATTENTION | _UNGATED_MIXTURE | _POST_NORM
    ),
    "bailingmoe3": _Design(
        _KDA_HYBRID | {"leading_dense_block_count": 0},
        *_hybrid(_BAILING_KDA, _BAILING_MLA, _MIXTURE),
        _OTHER_NORM_NAME,
    ),
    "glm5-next": _Design(
        _GLM5 | {"leading_dense_block_count": 0},
        [mixer | _MIXTURE | STREAM_MIXERS for mixer in (*[_GLM5_KDA] * 3, _GLM5_MLA)],
        _GLM5_MLA | _MIXTURE,
    ),
    "qwen4exp": _Design(
        _QWEN4,
        *_hybrid(DELTA_NET, _QWEN4_ATTENTION, _QWEN4_REST),
        copies={f"nextn.hc_head_{name}": f"output_hc_{name}" for name in _QWEN4_MERGER},
        outside_layers={f"output_hc_{name}": shape for name, shape in _QWEN4_MERGER.items()},
    ),
}
WITH_HEADS = tuple(_DESIGNS)


def _head(random, design, target):
    shapes = design.head | {"attn_norm": [WIDTH], "nextn.hnorm": [WIDTH]}
    head = random_tensors(random, shapes, strength=_LAYER_STRENGTH)
    is_gated = "attn_gate" in shapes or shapes.get("attn_q") == GATED_ATTENTION["attn_q"]
    output = "attn_output_b" if "attn_output_b" in shapes else "attn_output"
    head[f"{output}.weight"] *= _ATTENTION_GAIN * (2 if is_gated else 1)  # a gate halves it
    from_hidden = random.normal(0, _HIDDEN_GAIN / WIDTH**0.5, (WIDTH, WIDTH))
    head["nextn.eh_proj.weight"] = np.hstack([np.eye(WIDTH), from_hidden], dtype=np.float32)
    head["nextn.enorm.weight"] = np.ones(WIDTH, np.float32)
    head |= {f"{name}.weight": target[f"{source}.weight"] for name, source in design.copies.items()}
    return {_HEAD + name: tensor for name, tensor in head.items()}


def _adapt_to_qwen4exp(tensors, only_head):
    """Drops the usual norms, which the streams' mixers replace, and makes the head norm each stream apart."""
    del tensors["output_norm.weight"]
    for block in range(LAYERS + 1):
        del tensors[f"blk.{block}.attn_norm.weight"]
    tensors[f"{_HEAD}nextn.hnorm.weight"] = np.tile(tensors[f"{_HEAD}nextn.hnorm.weight"], 4)
    if only_head:
        tensors |= dict.fromkeys(f"output_hc_{name}.weight" for name in _QWEN4_MERGER)


def make_target_with_head(architecture, tiny, folder, only_head=False):
    """Writes the target. `only_head` leaves out the trunk, as llama.cpp's converter does with --mtp."""
    design = _DESIGNS[architecture]
    settings = design.settings | {"block_count": LAYERS + 1, "nextn_predict_layers": 1}
    fields, tensors = shared_parts(architecture, settings, tiny)
    random = np.random.default_rng(0)
    trunk = random_layers(random, design.layers, _LAYER_STRENGTH)
    tensors |= trunk | random_tensors(random, design.outside_layers)
    tensors |= _head(random, design, tensors)
    if architecture == "qwen4exp":
        _adapt_to_qwen4exp(tensors, only_head)
    if only_head:
        tensors |= dict.fromkeys(trunk)
    name = f"mtp-{architecture}" if only_head else f"{architecture}-with-head"
    return write_gguf(folder / f"{name}.gguf", fields, tensors)
