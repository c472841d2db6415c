"""Makes drafters with the options inside a layer that only our own graph runs."""

from collections.abc import Collection
from typing import Any

import numpy as np
import torch

from tests.support import tiny_blocks, tiny_models
from tests.support.tiny_models import Checkpoint, RandomWeights

_BIASED = {"attention bias": ".self_attn.", "MLP bias": ".mlp."}
# Each case has the options of `eagle3`, and then the settings of its config.
CASES: dict[str, tuple[tuple[str, ...], dict[str, Any]]] = {
    "q/k norms": (("q/k norms",), {}),
    "attention bias": (("attention bias",), {}),
    "MLP bias": (("MLP bias",), {}),
    **{name: ((), {"hidden_act": name}) for name in ("gelu", "gelu_new", "quick_gelu", "relu", "relu2")},
    "ordinary later layers": ((), {"num_hidden_layers": 3}),
    "a window in the last layer": ((), {"num_hidden_layers": 2, "sliding_window": 6, "max_window_layers": 1}),
    "later layers that read the embedding": (("joined",), {"num_hidden_layers": 2}),
    "all together": (
        ("q/k norms", "attention bias", "MLP bias", "joined", "five taps"),
        {
            "hidden_act": "relu",
            "num_hidden_layers": 2,
            "layer_types": ["sliding_attention", "full_attention"],
            "sliding_window": 6,
            "norm_before_residual": True,
            "norm_output": True,
            "rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32},
            "partial_rotary_factor": 0.5,
        },
    ),
}


def _biases(weights: RandomWeights, tensors: dict[str, Any], options: Collection[str]) -> dict[str, Any]:
    return {
        name.replace(".weight", ".bias"): weights.random.normal(0, 0.7, len(tensor)).astype(np.float32)
        for name, tensor in tensors.items()
        if name.endswith("_proj.weight") and any(_BIASED.get(option, "?") in name for option in options)
    }


def eagle3(model: Checkpoint, case: str) -> tuple[Checkpoint, tuple[int, ...]]:
    """Returns an EAGLE-3 drafter in DeepSpec's layout, and its taps."""
    options, settings = CASES[case]
    taps = (1, 2, 3, 5, 7) if "five taps" in options else (2, 4, 5)
    layout = {"architectures": ["Qwen3Eagle3Model"], "target_layer_ids": [tap - 1 for tap in taps]}
    checkpoint, weights = tiny_models.drafter(model, **layout, **settings), RandomWeights(5)
    config, width = checkpoint.config, checkpoint.config["hidden_size"]
    tensors = {name: each for name, each in checkpoint.tensors.items() if not name.startswith("midlayer.")}
    tensors["fc.weight"] = weights.matrix(width, len(taps) * width)
    for index in range(config["num_hidden_layers"]):
        prefix, joined = f"layers.{index}.", index == 0 or "joined" in options
        tensors |= weights.layer(prefix, config, width * (1 + joined), strength=1.0)
        tensors[f"{prefix}hidden_norm.weight"] = weights.gains(width, 0.5)  # vLLM saves it even if unused.
        for x in "qk" if "q/k norms" in options else "":
            tensors[f"{prefix}self_attn.{x}_norm.weight"] = weights.gains(config["head_dim"], 0.5)
    return Checkpoint(config, tensors | _biases(weights, tensors, options)), taps


def with_biases(
    checkpoint: tiny_blocks.BlockCheckpoint, options: Collection[str] = tuple(_BIASED)
) -> tiny_blocks.BlockCheckpoint:
    """Adds biases to a block drafter that has Qwen3's layers."""
    checkpoint.config["attention_bias"] = "attention bias" in options
    biases = _biases(RandomWeights(5), checkpoint.tensors, options)
    checkpoint.tensors |= {name: torch.from_numpy(bias) for name, bias in biases.items()}
    return checkpoint
