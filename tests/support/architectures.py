"""Writes tiny targets of other architectures.

They have the tiny target's embedding and head, and their layers are weak, so its good drafter is often right
about them too.
"""

import numpy as np

from tests.support.gguf_files import read_gguf, write_gguf

WIDTH, LAYERS, MLP = 64, 8, 96
HEADS = {"attention.head_count": 4, "attention.head_count_kv": 2}
SSM = {"ssm.conv_kernel": 4, "ssm.inner_size": 64, "ssm.state_size": 16, "ssm.time_step_rank": 4}

ATTENTION = {"attn_q": [64, 64], "attn_k": [32, 64], "attn_v": [32, 64], "attn_output": [64, 64]}
HEAD_NORMS = {"attn_q_norm": [16], "attn_k_norm": [16]}
GATED = {"ffn_gate": [MLP, 64], "ffn_up": [MLP, 64], "ffn_down": [64, MLP]}
LLAMA = ATTENTION | GATED | {"ffn_norm": [64]}
EXPERTS = {
    "ffn_gate_inp": [4, 64],
    "ffn_gate_exps": [4, 32, 64],
    "ffn_up_exps": [4, 32, 64],
    "ffn_down_exps": [4, 64, 32],
}
BIASES = {f"{name}.bias": shape[:-1] for name, shape in (ATTENTION | EXPERTS).items()}
DELTA_NET = {
    "attn_qkv": [128, 64],
    "attn_gate": [64, 64],
    "ssm_conv1d": [128, 4],
    "ssm_dt.bias": [4],
    "ssm_a": [4],
}
DELTA_NET |= {"ssm_beta": [4, 64], "ssm_alpha": [4, 64], "ssm_norm": [16], "ssm_out": [64, 64]}
SHORT_CONV = {"shortconv.conv": [64, 3], "shortconv.in_proj": [192, 64], "shortconv.out_proj": [64, 64]}
MAMBA = {"ssm_in": [256, 64], "ssm_conv1d": [128, 4], "ssm_conv1d.bias": [128], "ssm_x": [36, 128]}
MAMBA |= {"ssm_dt": [128, 4], "ssm_dt.bias": [128], "ssm_a": [128, 16], "ssm_d": [128], "ssm_out": [64, 128]}
MAMBA2 = {"ssm_in": [196, 64], "ssm_conv1d": [128, 4], "ssm_dt.bias": [4], "ssm_a": [4, 1], "ssm_d": [4, 1]}
MAMBA2 |= {"ssm_conv1d.bias": [128], "ssm_norm": [2, 32], "ssm_out": [64, 64]}
GATED_ATTENTION = ATTENTION | HEAD_NORMS | {"attn_q": [128, 64]}

# Each architecture has its settings, and the layers that repeat.
ARCHITECTURES = {
    "qwen2": ({}, [LLAMA | {"attn_q.bias": [64], "attn_k.bias": [32], "attn_v.bias": [32]}]),
    "phi3": (
        {},
        [
            {
                "attn_qkv": [128, 64],
                "attn_output": [64, 64],
                "ffn_norm": [64],
                "ffn_up": [2 * MLP, 64],
                "ffn_down": [64, MLP],
            }
        ],
    ),
    "gemma2": (
        {"attention.sliding_window": 16, "attn_logit_softcapping": 2.0},
        [LLAMA | {"post_attention_norm": [64], "post_ffw_norm": [64]}],
    ),
    "gemma3": (
        {"attention.sliding_window": 16},
        [LLAMA | HEAD_NORMS | {"post_attention_norm": [64], "post_ffw_norm": [64]}],
    ),
    "qwen3moe": (
        {"expert_count": 4, "expert_used_count": 2, "expert_feed_forward_length": 32},
        [ATTENTION | HEAD_NORMS | EXPERTS | {"ffn_norm": [64]}],
    ),
    "granitemoe": (
        {"expert_count": 4, "expert_used_count": 2, "feed_forward_length": 32, "logit_scale": 1.0},
        [ATTENTION | EXPERTS | {"ffn_norm": [64]}],
    ),
    "gpt-oss": (
        {"expert_count": 4, "expert_used_count": 2, "expert_feed_forward_length": 32}
        | {"attention.sliding_window": 16},
        [ATTENTION | EXPERTS | BIASES | {"attn_sinks": [4], "post_attention_norm": [64]}],
    ),
    "qwen35": (
        SSM | {"ssm.group_count": 2, "rope.dimension_sections": [3, 3, 2, 0]},
        [mixer | GATED | {"post_attention_norm": [64]} for mixer in (*[DELTA_NET] * 3, GATED_ATTENTION)],
    ),
    "lfm2": (
        {"shortconv.l_cache": 3, "attention.head_count_kv": [0, 2] * 4},
        [SHORT_CONV | GATED | {"ffn_norm": [64]}, LLAMA | HEAD_NORMS],
    ),
    "nemotron_h": (
        SSM
        | {"ssm.group_count": 2, "attention.layer_norm_epsilon": 1e-5}
        | {"attention.head_count_kv": [0, 0, 2, 0] * 2, "feed_forward_length": [0, MLP, 0, 0] * 2},
        [MAMBA2, {"ffn_up": [MLP, 64], "ffn_down": [64, MLP]}, ATTENTION, MAMBA2],
    ),
    "mamba": (
        SSM
        | {
            "ssm.inner_size": 128,
            "attention.head_count": 0,
            "attention.head_count_kv": 0,
            "feed_forward_length": 0,
        },
        [MAMBA],
    ),
}
RECURRENT = ("qwen35", "lfm2", "nemotron_h", "mamba")
_WRITE_BACK = ("attn_output", "attn_output_b", "ssm_out", "shortconv.out_proj")
_WRITE_BACK += ("ffn_down", "ffn_down_exps", "ffn_down_shexp")


def _weights(random, name, shape, strength):
    if name == "ssm_a":
        return -random.uniform(0.05, 0.5, shape)  # a slow decay, so that a wrong state shows
    if name.removesuffix(".bias") in _WRITE_BACK and name.endswith(".bias"):
        return random.normal(0, strength / 50, shape)
    if name.endswith("norm") or name == "ssm_d":
        return random.uniform(0.5, 1.5, shape)
    return random.normal(0, (strength if name in _WRITE_BACK else 1) / shape[-1] ** 0.5, shape)


def random_tensors(random, shapes, prefix="", strength=0.2):
    tensors = {}
    for name, shape in shapes.items():
        suffix = "" if name.endswith(".bias") or name in ("ssm_a", "ssm_d") else ".weight"
        tensors[f"{prefix}{name}{suffix}"] = _weights(random, name, shape, strength).astype(np.float32)
    return tensors


def random_layers(random, layers, strength=0.2):
    tensors = {}
    for block in range(LAYERS):
        shapes = layers[block % len(layers)] | {"attn_norm": [WIDTH]}
        tensors |= random_tensors(random, shapes, f"blk.{block}.", strength)
    return tensors


def shared_parts(architecture, settings, tiny):
    """Returns a target's metadata, and the tensors that it takes from the tiny one."""
    fields, shared = read_gguf(tiny.target)
    sizes = {
        "context_length": 2048,
        "embedding_length": WIDTH,
        "block_count": LAYERS,
        "feed_forward_length": MLP,
    }
    sizes |= HEADS | {"attention.layer_norm_rms_epsilon": 1e-5, "rope.freq_base": 5000.0} | settings
    fields = {key: value for key, value in fields.items() if key.startswith("tokenizer.")}
    fields |= {"general.architecture": architecture} | {
        f"{architecture}.{key}": each for key, each in sizes.items()
    }
    return fields, {name: tensor.data for name, tensor in shared.items() if not name.startswith("blk.")}


def make_target(architecture, tiny, folder):
    settings, layers = ARCHITECTURES[architecture]
    fields, tensors = shared_parts(architecture, settings, tiny)
    if architecture == "lfm2":
        tensors["token_embd_norm.weight"] = tensors.pop("output_norm.weight")
    if architecture == "gemma2":
        # Its head is always its embedding. With mixed signs in the last norm, it does not repeat one token.
        del tensors["output.weight"]
        tensors["output_norm.weight"] = np.resize(np.float32([0.5, -0.5]), WIDTH)
    tensors |= random_layers(np.random.default_rng(0), layers)
    return write_gguf(folder / f"{architecture}.gguf", fields, tensors)
