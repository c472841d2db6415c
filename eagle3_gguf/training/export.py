"""This module writes a network as a checkpoint in the layout of the speculators library, which vLLM reads."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from eagle3_convert.files.outputs import atomic_output
from eagle3_gguf.training.network import Network
from eagle3_gguf.training.objective import DEPTH
from eagle3_gguf.training.saved_fit import write_tensors
from eagle3_gguf.training.tables import Tables

CONFIG_FILE, WEIGHTS_FILE = "config.json", "model.safetensors"
_OUTSIDE_THE_LAYER = ("fc", "input_norm", "norm")


def _checkpoint_name(name: str) -> str:
    if name in _OUTSIDE_THE_LAYER:
        return f"{name}.weight"
    block = "self_attn." if name[1:] == "_proj" else "mlp." if name.endswith("_proj") else ""
    return f"layers.0.{block}{name}.weight"


def write_json(path: Path, content: dict[str, Any]) -> None:
    with atomic_output(path) as partial:
        partial.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def write_checkpoint(
    folder: Path,
    network: Network,
    tables: Tables,
    *,
    taps: Sequence[int],
    target: str,
    context: int,
    window: int,
) -> None:
    """Writes the weights and the configuration into `folder`.

    `context` is the target's trained context length, and `window` is the longest text that the drafter was
    trained on.
    """
    shape, tokens, vocabulary_size = network.shape, tables.tokens, len(tables.embedding)
    weights = {_checkpoint_name(name): each for name, each in network.state_dict().items()}
    weights |= {"embed_tokens.weight": tables.embedding, "lm_head.weight": tables.head}
    tensors = {name: each.cpu().to(torch.bfloat16) for name, each in weights.items()}
    if len(tokens) < vocabulary_size:
        offsets, everything = tokens - torch.arange(len(tokens)), torch.arange(vocabulary_size)
        tensors |= {"d2t": offsets, "t2d": torch.isin(everything, tokens)}
    config = {
        "architectures": ["Eagle3DraftModel"],
        "speculators_model_type": "eagle3",
        "speculators_config": {
            "algorithm": "eagle3",
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": DEPTH}],
            "verifier": {"name_or_path": target, "architectures": []},
        },
        "eagle_aux_hidden_state_layer_ids": list(taps),
        "target_hidden_size": shape.feature_width // len(taps),
        "draft_vocab_size": len(tokens),
        "draft_window": window,
        "norm_before_fc": shape.norm_before_fc,
        "norm_before_residual": shape.norm_before_residual,
        "dtype": "bfloat16",
        "transformer_layer_config": {
            "model_type": "llama",
            "hidden_act": "silu",
            "hidden_size": shape.width,
            "intermediate_size": shape.mlp_width,
            "num_attention_heads": shape.heads,
            "num_key_value_heads": shape.kv_heads,
            "head_dim": shape.head_size,
            "num_hidden_layers": 1,
            "max_position_embeddings": context,
            "rms_norm_eps": shape.norm_epsilon,
            "rope_theta": shape.rope_base,
            "tie_word_embeddings": False,
            "vocab_size": vocabulary_size,
        },
    }
    write_tensors(folder / WEIGHTS_FILE, tensors, {"format": "pt"})
    write_json(folder / CONFIG_FILE, config)
