"""Makes seeded Hugging Face checkpoints in milliseconds, for the tests and the device check."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file

VOCABULARY = 288  # every byte, a few merges and special tokens, and padding
DRAFT_VOCABULARY = 224
SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
EOS = SPECIAL_TOKENS.index("<|im_end|>")

_MERGES = ("t h", "th e", "i n", "e r", "a n", "Ġ the")

Tensors = dict[str, NDArray[Any]]


@dataclass
class Checkpoint:
    """A checkpoint in memory, which a test can change before saving it."""

    config: dict[str, Any]
    tensors: Tensors
    other_files: dict[str, Any] = field(default_factory=dict)  # JSON, by file name

    def save(self, folder: Path) -> Path:
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in {"config.json": self.config, **self.other_files}.items():
            (folder / name).write_text(json.dumps(content), encoding="utf-8")
        save_file({name: value.copy() for name, value in self.tensors.items()}, folder / "model.safetensors")
        return folder


def tokenizer_files() -> dict[str, Any]:
    # Byte-level BPE spells each unprintable byte with a character from 256 on.
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    alphabet = [*map(chr, printable), *(chr(256 + index) for index in range(256 - len(printable)))]
    tokens = [*SPECIAL_TOKENS, *alphabet, *(merge.replace(" ", "") for merge in _MERGES)]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    tokenizer = {
        "added_tokens": [
            {"id": id, "content": text, "special": True} for id, text in enumerate(SPECIAL_TOKENS)
        ],
        "pre_tokenizer": byte_level,
        "model": {"type": "BPE", "vocab": {token: id for id, token in enumerate(tokens)}, "merges": _MERGES},
    }
    settings = {"bos_token": SPECIAL_TOKENS[1], "eos_token": SPECIAL_TOKENS[EOS]}
    return {"tokenizer.json": tokenizer, "tokenizer_config.json": settings}


class RandomWeights:
    """Draws seeded tensors of the sizes that a trained model's would have."""

    def __init__(self, seed: int) -> None:
        self.random = np.random.default_rng(seed)

    def matrix(self, rows: int, columns: int, gain: float = 1.0) -> NDArray[np.float32]:
        return self.random.normal(0, gain / columns**0.5, (rows, columns)).astype(np.float32)

    def gains(self, size: int, spread: float) -> NDArray[np.float32]:
        """Returns a norm's weights. They are never all ones, so that a norm in the wrong place shows."""
        return self.random.uniform(1 - spread, 1 + spread, size).astype(np.float32)

    def layer(self, prefix: str, config: dict[str, Any], input_width: int, strength: float) -> Tensors:
        width, mlp = config["hidden_size"], config["intermediate_size"]
        queries, keys = (
            config[f"num_{kind}_heads"] * config["head_dim"] for kind in ("attention", "key_value")
        )
        tensors = {
            "input_layernorm": self.gains(width, 0.5),
            "self_attn.q_proj": self.matrix(queries, input_width, 1.5),
            "self_attn.k_proj": self.matrix(keys, input_width, 1.5),
            "self_attn.v_proj": self.matrix(keys, input_width),
            "self_attn.o_proj": self.matrix(width, queries, strength),
            "post_attention_layernorm": self.gains(width, 0.5),
            "mlp.gate_proj": self.matrix(mlp, width),
            "mlp.up_proj": self.matrix(mlp, width),
            "mlp.down_proj": self.matrix(width, mlp, strength),
        }
        return {f"{prefix}{name}.weight": tensor for name, tensor in tensors.items()}


def layer_config(width: int) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "hidden_act": "silu",
        "hidden_size": width,
        "intermediate_size": 96,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 64,  # a size that the GPUs' attention kernels take
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-5,
        "rope_theta": 5000.0,
        "vocab_size": VOCABULARY,
        "tie_word_embeddings": False,
    }


def target(*, qwen3: bool = False, seed: int = 0, **settings: Any) -> Checkpoint:
    """Returns a target with weak layers, so the next token depends mostly, but not only, on the last one."""
    config: dict[str, Any] = layer_config(64) | {
        "architectures": ["LlamaForCausalLM"],
        "num_hidden_layers": 8,
    }
    if qwen3:
        config |= {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3"}
    config |= settings
    weights, width, size = RandomWeights(seed), config["hidden_size"], config["vocab_size"]
    tensors = {
        "model.embed_tokens.weight": weights.matrix(size, width, width**0.5),
        "model.norm.weight": weights.gains(width, 0.1),
    }
    if not config["tie_word_embeddings"]:
        tensors["lm_head.weight"] = weights.matrix(size, width, 3.0)
        tensors["lm_head.weight"][: len(SPECIAL_TOKENS)] = 0  # so that answers don't end by chance
    for block in range(config["num_hidden_layers"]):
        prefix = f"model.layers.{block}."
        tensors |= weights.layer(prefix, config, width, strength=0.15)
        if qwen3:
            tensors |= {
                f"{prefix}self_attn.{x}_norm.weight": weights.gains(config["head_dim"], 0.5) for x in "qk"
            }
    return Checkpoint(config, tensors, tokenizer_files())


def drafter(
    model: Checkpoint, *, embedding: bool = False, head: bool = True, reduced: bool = True, seed: int = 1,
    **settings: Any,
) -> Checkpoint:  # fmt: skip
    """Returns a random drafter in SpecForge's layout. It borrows an `embedding` or `head` that it lacks."""
    target_width, size = model.config["hidden_size"], model.config["vocab_size"]
    rows = DRAFT_VOCABULARY if head and reduced else size
    config: dict[str, Any] = layer_config(target_width) | {
        "architectures": ["LlamaForCausalLMEagle3"],
        "num_hidden_layers": 1,
        "vocab_size": size,
        "draft_vocab_size": rows,
        **settings,
    }
    weights, width = RandomWeights(seed), config["hidden_size"]
    tensors: Tensors = {
        "fc.weight": weights.matrix(width, 3 * target_width),
        "midlayer.hidden_norm.weight": weights.gains(width, 0.5),
        **weights.layer("midlayer.", config, 2 * width, strength=1.0),
        "norm.weight": weights.gains(width, 0.5),
    }
    if embedding:
        tensors["embed_tokens.weight"] = weights.matrix(size, width, width**0.5)
    if head:
        tensors["lm_head.weight"] = weights.matrix(rows, width, 3.0)
    if rows < size:
        ids = np.sort(weights.random.choice(size, rows, replace=False))
        tensors["d2t"] = ids - np.arange(rows)
        tensors["t2d"] = np.isin(np.arange(size), ids)
    return Checkpoint(config, tensors)


def good_drafter(model: Checkpoint) -> Checkpoint:
    """Returns a drafter that is right about half the time, with no training.

    It attends to its own token, passes that token's embedding on, and borrows the target's head.
    """
    width = model.config["hidden_size"]
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": width}
    checkpoint = drafter(model, embedding=False, head=False, reduced=False, seed=1, **heads)
    token_half = np.eye(width, 2 * width, dtype=np.float32)
    checkpoint.tensors |= {
        "midlayer.input_layernorm.weight": np.ones(width, np.float32),
        "midlayer.self_attn.q_proj.weight": token_half * 1.5,
        "midlayer.self_attn.k_proj.weight": token_half * 1.5,
        "midlayer.self_attn.v_proj.weight": token_half,
        "midlayer.self_attn.o_proj.weight": np.eye(width, dtype=np.float32) * 4,
        "norm.weight": model.tensors["model.norm.weight"],
    }
    checkpoint.tensors["fc.weight"] *= 0.2
    checkpoint.config["norm_before_residual"] = True  # or each depth would carry the tokens before it
    return checkpoint


def as_speculators(checkpoint: Checkpoint, **settings: Any) -> Checkpoint:
    """Returns the same drafter in the layout of vLLM's speculators."""
    layer = dict(checkpoint.config)
    moved = ("architectures", "draft_vocab_size", "norm_before_residual")
    top = {key: layer.pop(key) for key in moved if key in layer}
    config = top | {"architectures": ["Eagle3Speculator"], "transformer_layer_config": layer, **settings}
    return Checkpoint(config, {k.replace("midlayer.", "layers.0."): v for k, v in checkpoint.tensors.items()})
