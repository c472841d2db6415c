"""Makes seeded checkpoints of the other block drafters that llama.cpp runs, in their published layouts."""

import numpy as np
import torch

from tests.support import tiny_blocks
from tests.support.gguf_files import edit_gguf, read_gguf
from tests.support.tiny_models import RandomWeights

WINDOW = 12


def _add(checkpoint, arrays):
    checkpoint.tensors |= {name: torch.from_numpy(each).bfloat16() for name, each in arrays.items()}
    return checkpoint


def _layers(checkpoint):
    return [f"layers.{index}." for index in range(checkpoint.config["num_hidden_layers"])]


def _nest(checkpoint, architecture, **own):
    """Moves the taps and the mask token into dflash_config, and adds `own` there."""
    config = checkpoint.config
    moved = {key: config.pop(key) for key in ("target_layer_ids", "mask_token_id") if key in config}
    config |= {
        "architectures": [architecture],
        "dflash_config": config.get("dflash_config", {}) | moved | own,
    }
    return checkpoint


def _with_sinks(checkpoint):
    random, heads = np.random.default_rng(5), checkpoint.config["num_attention_heads"]
    names = [f"{layer}self_attn.attention_sink_bias" for layer in _layers(checkpoint)]
    checkpoint.config["dflash_config"]["attention_sink_bias"] = True
    return _add(checkpoint, {name: random.uniform(2, 4, heads) for name in names})


def _with_convolutions(checkpoint, kernel):
    weights, width, group = RandomWeights(6), checkpoint.config["hidden_size"], 16
    checkpoint.config["dflash_config"] |= {"conv_kernel_size": kernel, "conv_group_size": group}
    for name in (f"{layer}{kind}_conv" for layer in _layers(checkpoint) for kind in ("attention", "mlp")):
        arrays = {
            f"{name}.base_kernel": weights.random.uniform(0.2, 0.8, (2, kernel, width)),
            f"{name}.kernel_projection.weight": weights.matrix(2 * kernel * width // group, width, 0.3),
        }
        _add(checkpoint, arrays)
    return checkpoint


def dflash2(model, *, kernel=2, **settings):
    checkpoint, weights, rank = tiny_blocks.dflash(model, **settings), RandomWeights(7), 32
    _nest(checkpoint, "DFlash2DraftModel", selector_rank=rank, selector_top_k=4)
    arrays = {
        f"candidate_selector.{role}_codebook": weights.matrix(model.config["vocab_size"], rank, 3.0)
        for role in ("predecessor", "successor")
    }
    arrays["candidate_selector.hidden_projection.weight"] = weights.matrix(rank, model.config["hidden_size"])
    return _with_convolutions(_add(checkpoint, arrays), kernel)


def lilicorr(model, *, kernel=2, hidden=32, **settings):
    """Returns a drafter like NVIDIA's, with sinks and a sliding window."""
    checkpoint, weights = tiny_blocks.dflash(model, **settings), RandomWeights(8)
    width, block, count, heads = model.config["hidden_size"], checkpoint.config["block_size"], 4, 2
    sizes = {"candidate_topk": count, "hidden_size": hidden, "num_layers": 2, "num_heads": heads}
    sizes |= {"mlp_ratio": 2.0, "factor_dim": 16, "vector_eps": 1e-4, "logit_scale": 8.0, "enabled": True}
    own = {f"lilicorr_{key}": value for key, value in sizes.items()}
    own |= {"use_swa": True, "swa_window_size": WINDOW, "causal": False, "projector_type": "lilicorr"}
    _nest(checkpoint, "LiLiCorrDraftModel", **own).config["num_target_layers"] = 0
    inputs = ("pass_hidden_proj.", "context_proj.", *(["token_proj."] if hidden != width else []))
    linear = dict.fromkeys(inputs, (hidden, width)) | {
        "feature_mlp.up_proj.": (hidden, 5),
        "feature_mlp.down_proj.": (hidden, hidden),
        "factor_input_proj.": (hidden, 3 * hidden),
        **{f"{x}_head.": (16, hidden) for x in ("in", "out", "anchor_out")},
    }
    norms = ["output_norm", "anchor_norm"]
    for layer in ("layers.0.", "layers.1."):
        norms += [f"{layer}attn_norm", f"{layer}mlp_norm"]
        linear |= {f"{layer}attn.in_proj_": (3 * hidden, hidden), f"{layer}attn.out_proj.": (hidden, hidden)}
        linear |= {
            f"{layer}mlp.up_proj.": (2 * hidden, hidden),
            f"{layer}mlp.down_proj.": (hidden, 2 * hidden),
        }
    normal = weights.random.normal
    arrays = {
        **{f"{name}weight": weights.matrix(*shape) for name, shape in linear.items()},
        **{f"{name}bias": normal(0, 0.1, shape[0]) for name, shape in linear.items()},
        **{f"{name}.weight": weights.gains(hidden, 0.5) for name in norms},
        "feature_norm.weight": weights.gains(5, 0.5),
        "feature_norm.bias": np.zeros(5),  # Other drafters' biases are dropped if they are zero.
        "slot_embedding": normal(size=(1, 1, block - 1, 1, hidden)),
        "rank_embedding": normal(size=(1, 1, 1, count, hidden)),
        "relative_slot_bias": normal(size=(heads, 2 * block - 1)),
        "same_slot_bias": normal(size=heads),
    }
    _with_sinks(_add(checkpoint, {f"lilicorr.{name}": each for name, each in arrays.items()}))
    return _with_convolutions(checkpoint, kernel) if kernel else checkpoint


def lfm2(model):
    checkpoint = tiny_blocks.dspark(model, rope_is_neox_style=False)
    return _nest(checkpoint, "Lfm2DSparkDraftModel")


def nemotron(model):
    return _with_sinks(_nest(tiny_blocks.dspark(model, confidence=False), "Qwen3DSparkModel"))


def muse(model):
    checkpoint = tiny_blocks.dflash(model, window=WINDOW)
    config, tensors = checkpoint.config, checkpoint.tensors
    config |= config.pop("dflash_config") | {"architectures": ["MuseGlimmerAssistantModel"]}
    del config["vocab_size"], config["num_target_layers"]
    config |= {"model_type": "muse_glimmer_assistant"}
    tensors["encoder.fc.weight"] = tensors.pop("fc.weight")
    tensors["encoder.output_norm_enc.weight"] = tensors.pop("hidden_norm.weight")
    return checkpoint


def gemma4(model):
    rope = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e3}
    checkpoint, weights = tiny_blocks.dspark(model, own_tables=True), RandomWeights(9)
    config, width = checkpoint.config, model.config["hidden_size"]
    config |= {
        "architectures": ["Gemma4DSparkModel"],
        "attention_k_eq_v": True,
        "hidden_activation": "gelu_pytorch_tanh",
        "global_head_dim": config["head_dim"],
        "num_global_key_value_heads": config["num_key_value_heads"],
        "head_dim": 32,  # This and the next belong to the target's sliding layers.
        "num_key_value_heads": 4,
        "rope_parameters": {"full_attention": rope, "sliding_attention": {"rope_type": "default"}},
    }
    del config["hidden_act"], config["rope_theta"]
    checkpoint.tensors["embed_tokens.weight"] /= width**0.5
    for layer in _layers(checkpoint):
        del checkpoint.tensors[f"{layer}self_attn.v_proj.weight"]
        checkpoint.tensors[f"{layer}self_attn.q_norm.weight"] /= 8  # Its scores are not scaled down.
        arrays = {
            f"{layer}{x}_feedforward_layernorm.weight": weights.gains(width, 0.5) for x in ("pre", "post")
        }
        _add(checkpoint, arrays | {f"{layer}layer_scalar": weights.gains(1, 0.5)})
    return checkpoint


def minimax(model):
    checkpoint = _nest(tiny_blocks.dspark(model, window=WINDOW), "DSparkMiniMaxDraftModel")
    text = checkpoint.config | {
        "hidden_act": "swigluoai",
        "swiglu_alpha": 1.702,
        "swiglu_limit": 7.0,
        "use_gemma_norm": True,
        "partial_rotary_factor": 0.5,
        "dspark_ffn_hidden_size": checkpoint.config["intermediate_size"],
        "intermediate_size": 32,
    }
    tensors = {}
    for name, tensor in checkpoint.tensors.items():
        parts = name.split(".", 2)
        own = ".".join([*parts[:2], "decoder_layer", *parts[2:]]) if parts[0] == "layers" else name
        own = "final_norm.weight" if name == "norm.weight" else own
        tensors[f"language_model.model.dspark.{own}"] = tensor - 1 if name.endswith("norm.weight") else tensor
    return tiny_blocks.BlockCheckpoint({"architectures": text["architectures"], "text_config": text}, tensors)


def in_nvfp4(checkpoint):
    """Gives some matrices random NVFP4 weights, as ModelOpt stores them."""
    random = np.random.default_rng(10)
    names = [
        "fc.weight",
        *(f"{layer}mlp.{x}_proj.weight" for layer in _layers(checkpoint) for x in ("gate", "up")),
    ]
    for name in names:
        rows, columns = checkpoint.tensors[name].shape
        checkpoint.tensors |= {
            name: torch.from_numpy(random.integers(0, 256, (rows, columns // 2), dtype=np.uint8)),
            f"{name}_scale": torch.from_numpy(random.uniform(1, 3, (rows, columns // 16))).to(
                torch.float8_e4m3fn
            ),
            f"{name}_scale_2": torch.tensor(0.3 / columns**0.5),
        }
    checkpoint.config["quantization_config"] = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    return checkpoint


def as_mistral_large4(dspark, path):
    """Rewrites a DSpark GGUF as llama.cpp's converter writes Mistral Large 4's, and returns its path."""
    fields, tensors = read_gguf(dspark)
    weights, width, heads = RandomWeights(11), fields["dflash.embedding_length"], 4
    rank, rotated, head, markov = 96, 32, 64, 32
    sizes = {"kv_lora_rank": rank, "key_length": rank + rotated, "value_length": rank, "head_count_kv": 1}
    sizes |= {"key_length_mla": head, "value_length_mla": head, "sliding_window": WINDOW}
    changes = {f"dflash.attention.{key}": size for key, size in sizes.items()}
    changes |= {"dflash.rope.dimension_count": rotated, "dflash.final_logit_softcapping": 30.0}
    changes |= {"dflash.has_confidence_head": False}
    dropped = ("attn_k.", "attn_v.", "attn_q_norm.", "attn_k_norm.", "conf_proj.")
    arrays = {name: None for name in tensors if any(part in name for part in dropped)} | {
        "mask_embd.weight": weights.matrix(fields["dflash.block_size"] - 1, width, 4.0),
        "joint_proj.weight": weights.matrix(3 * markov, width + 2 * markov),
        "joint_proj.bias": weights.gains(3 * markov, 0.5) - 1,
    }
    for index in range(fields["dflash.block_count"]):
        arrays |= {
            f"blk.{index}.attn_kv_a_mqa.weight": weights.matrix(rank + rotated, width),
            f"blk.{index}.attn_kv_a_norm.weight": weights.gains(rank, 0.5),
            f"blk.{index}.attn_k_b.weight": weights.matrix(heads * rank, head - rotated).reshape(
                heads, rank, -1
            ),
            f"blk.{index}.attn_v_b.weight": weights.matrix(heads * head, rank).reshape(heads, head, rank),
        }
    return edit_gguf(dspark, path, changes, arrays)


VARIANTS = {each.__name__: each for each in (dflash2, lilicorr, lfm2, nemotron, muse, gemma4, minimax)}
