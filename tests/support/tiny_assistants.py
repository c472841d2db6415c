"""Makes a tiny Gemma 4 and an assistant for it, as checkpoints and as GGUFs."""

import numpy as np

from tests.support.gguf_files import read_gguf, write_gguf
from tests.support.tiny_models import VOCABULARY, Checkpoint, RandomWeights

WIDTH, ASSISTANT_WIDTH, MLP, HEADS, WINDOW = 64, 96, 96, 4, 16
SLIDING, FULL = "sliding_attention", "full_attention"
HEAD_SIZES, KV_HEADS = {SLIDING: 64, FULL: 128}, {SLIDING: 2, FULL: 1}
# The last two layers reuse the keys and values of the two before them, as in Gemma 4's smaller models.
LAYER_TYPES, SHARED_LAYERS = [SLIDING, FULL] * 3, 2

_GGUF_NAMES = {
    "input_layernorm.weight": "attn_norm",
    "post_attention_layernorm.weight": "post_attention_norm",
    "pre_feedforward_layernorm.weight": "ffn_norm",
    "post_feedforward_layernorm.weight": "post_ffw_norm",
    "self_attn.o_proj.weight": "attn_output",
    "layer_scalar": "layer_output_scale",
    **{f"self_attn.{x}_proj.weight": f"attn_{x}" for x in "qkv"},
    **{f"self_attn.{x}_norm.weight": f"attn_{x}_norm" for x in "qk"},
    **{f"mlp.{x}_proj.weight": f"ffn_{x}" for x in ("gate", "up", "down")},
}


def _config(width, layer_types, shared):
    return {
        "model_type": "gemma4_text",
        "vocab_size": VOCABULARY,
        "hidden_size": width,
        "intermediate_size": MLP,
        "num_hidden_layers": len(layer_types),
        "layer_types": layer_types,
        "num_kv_shared_layers": shared,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS[SLIDING],
        "num_global_key_value_heads": KV_HEADS[FULL],
        "attention_k_eq_v": True,
        "head_dim": HEAD_SIZES[SLIDING],
        "global_head_dim": HEAD_SIZES[FULL],
        "sliding_window": WINDOW,
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-5,
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 0,
        "rope_parameters": {
            SLIDING: {"rope_type": "default", "rope_theta": 500.0},
            FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 5000.0},
        },
    }


def _layers(weights, config, strength):
    width, tensors = config["hidden_size"], {}
    for block, kind in enumerate(config["layer_types"]):
        size = HEAD_SIZES[kind]
        layer = {
            "input_layernorm.weight": weights.gains(width, 0.5),
            "self_attn.q_proj.weight": weights.matrix(HEADS * size, width),
            "self_attn.q_norm.weight": weights.gains(size, 0.5) * 2 / size**0.5,
            "self_attn.o_proj.weight": weights.matrix(width, HEADS * size),
            "post_attention_layernorm.weight": weights.gains(width, 0.5) * strength,
            "pre_feedforward_layernorm.weight": weights.gains(width, 0.5),
            "mlp.gate_proj.weight": weights.matrix(MLP, width),
            "mlp.up_proj.weight": weights.matrix(MLP, width),
            "mlp.down_proj.weight": weights.matrix(width, MLP),
            "post_feedforward_layernorm.weight": weights.gains(width, 0.5) * strength / 2,
            "layer_scalar": weights.gains(1, 0.1),
        }
        if block < config["num_hidden_layers"] - config["num_kv_shared_layers"]:
            layer["self_attn.k_norm.weight"] = weights.gains(size, 0.5)
            for part in "kv" if kind == SLIDING else "k":
                layer[f"self_attn.{part}_proj.weight"] = weights.matrix(KV_HEADS[kind] * size, width)
        tensors |= {f"model.layers.{block}.{name}": tensor for name, tensor in layer.items()}
    return tensors


def gemma4(tiny_model):
    """Returns a Gemma 4 with weak layers, and with the embedding and head of the tiny target."""
    config = _config(WIDTH, LAYER_TYPES, SHARED_LAYERS)
    config |= {"architectures": ["Gemma4ForCausalLM"], "tie_word_embeddings": False}
    tensors = {name: tensor for name, tensor in tiny_model.tensors.items() if ".layers." not in name}
    tensors["model.embed_tokens.weight"] = tensors["model.embed_tokens.weight"] / WIDTH**0.5
    return Checkpoint(config, tensors | _layers(RandomWeights(2), config, strength=0.08))


def assistant(target):
    """Returns an assistant that is often right, because it passes the token's embedding to the same head."""
    text, weights = _config(ASSISTANT_WIDTH, [SLIDING, SLIDING, FULL], 3), RandomWeights(3)
    head = np.pad(target.tensors["lm_head.weight"], ((0, 0), (0, ASSISTANT_WIDTH - WIDTH)))
    passing = np.eye(ASSISTANT_WIDTH, 2 * WIDTH, dtype=np.float32)
    passing[WIDTH:] = 0
    tensors = {
        "model.embed_tokens.weight": head,
        "model.norm.weight": weights.gains(ASSISTANT_WIDTH, 0.1),
        "pre_projection.weight": passing + weights.matrix(ASSISTANT_WIDTH, 2 * WIDTH, 0.2),
        "post_projection.weight": weights.matrix(WIDTH, ASSISTANT_WIDTH),
    }
    config = {
        "architectures": ["Gemma4AssistantForCausalLM"],
        "model_type": "gemma4_assistant",
        "backbone_hidden_size": WIDTH,
        "text_config": text,
    }
    return Checkpoint(config, tensors | _layers(weights, text, strength=0.12))


def write_gemma4(target, tokenizer_file, path):
    """Writes the GGUF of `gemma4`, with the tokenizer of another GGUF."""
    settings = {
        "context_length": 2048,
        "embedding_length": WIDTH,
        "embedding_length_per_layer_input": 0,
        "block_count": len(LAYER_TYPES),
        "feed_forward_length": MLP,
        "attention.head_count": HEADS,
        "attention.head_count_kv": [KV_HEADS[kind] for kind in LAYER_TYPES],
        "attention.sliding_window": WINDOW,
        "attention.sliding_window_pattern": [kind == SLIDING for kind in LAYER_TYPES],
        "attention.shared_kv_layers": SHARED_LAYERS,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.freq_base": 5000.0,
        "rope.freq_base_swa": 500.0,
    }
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        settings |= {key: HEAD_SIZES[FULL], f"{key}_swa": HEAD_SIZES[SLIDING]}
    fields = {key: each for key, each in read_gguf(tokenizer_file)[0].items() if key.startswith("tokenizer.")}
    fields |= {"general.architecture": "gemma4"} | {f"gemma4.{key}": each for key, each in settings.items()}
    tensors = {
        "token_embd.weight": target.tensors["model.embed_tokens.weight"],
        "output_norm.weight": target.tensors["model.norm.weight"],
        "output.weight": target.tensors["lm_head.weight"],
        "rope_freqs.weight": np.float32([1] * 16 + [1e30] * 48),
    }
    for name, tensor in target.tensors.items():
        if name.startswith("model.layers."):
            _, _, block, part = name.split(".", 3)
            tensors[f"blk.{block}.{_GGUF_NAMES[part]}.weight"] = tensor
    return write_gguf(path, fields, tensors)
