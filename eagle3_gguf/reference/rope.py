"""This module computes the RoPE frequencies of a Hugging Face config, for the reference drafters."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


def rope_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the config with its RoPE settings at the top level."""
    # transformers 5 moved theta and the scaling into rope_parameters; older configs keep them apart.
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope = rope.get((config.get("layer_types") or ["full_attention"])[0], rope)
    return {key: value for key, value in (*config.items(), *rope.items()) if value is not None}


def yarn_magnitude(rope: Mapping[str, Any]) -> float:
    """Returns the factor by which YaRN multiplies the cosines and sines."""
    if (rope.get("rope_type") or rope.get("type")) != "yarn":
        return 1.0
    stretch = 0.1 * math.log(rope["factor"])
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return float(
            rope.get(
                "attention_factor", (1 + rope["mscale"] * stretch) / (1 + rope["mscale_all_dim"] * stretch)
            )
        )
    return float(rope.get("attention_factor", 1 + stretch))


def rope_frequencies(rope: Mapping[str, Any], head_dim: int) -> Tensor:
    """Returns the radians per position for each of a head's rotating pairs."""
    rotated, theta = (
        int(head_dim * rope.get("partial_rotary_factor", 1)),
        float(rope.get("rope_theta", 10000)),
    )
    frequencies = 1 / torch.pow(theta, torch.arange(0, rotated, 2, dtype=torch.float32) / rotated)
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind in ("default", "mrope"):  # For text, all of mRoPE's axes have the same position.
        return frequencies
    if kind == "yarn":
        # Between the pair that turns beta_fast times in the original context and the one that turns beta_slow
        # times, the slowing grows from none to the whole factor.
        radians = [math.tau * rope.get(key, turns) for key, turns in (("beta_fast", 32), ("beta_slow", 1))]
        first, last = (
            rotated / 2 * math.log(rope["original_max_position_embeddings"] / each, theta) for each in radians
        )
        if rope.get("truncate", True):
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, rotated - 1)
        ramp = ((torch.arange(len(frequencies)) - first) / max(last - first, 0.001)).clamp(0, 1)
        return torch.lerp(frequencies, frequencies / float(rope["factor"]), ramp)
    if kind == "linear":
        return frequencies / float(rope["factor"])
    if kind == "llama3":
        # Pairs that turn often within the original context keep their speed, pairs that turn rarely are
        # slowed by the whole factor, and those in between are blended.
        turns = frequencies * float(rope["original_max_position_embeddings"]) / math.tau
        low, high = float(rope["low_freq_factor"]), float(rope["high_freq_factor"])
        kept = ((turns - low) / (high - low)).clamp(0, 1)
        return torch.lerp(frequencies / float(rope["factor"]), frequencies, kept)
    raise ValueError(f"the reference does not implement {kind!r} rope scaling")
