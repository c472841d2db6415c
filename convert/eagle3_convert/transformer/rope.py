"""Reads the rotary position (RoPE) settings, in both the old and the new spellings of transformers."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from eagle3_convert.readers.config import CheckpointConfig
from eagle3_convert.readers.gguf_header import Metadata
from eagle3_convert.writers import metadata

DEFAULT_BASE = 10000.0
_NO_ROTATION = 1e30  # Dividing a frequency by this leaves its pair of channels unrotated.

_TARGET_KINDS = ("default", "linear", "llama3")
# For text, mRoPE's axes all have the same position. Dynamic scaling starts only past the trained length.
_DRAFTER_KINDS = (*_TARGET_KINDS, "yarn", "mrope", "dynamic")


@dataclass(frozen=True)
class Rope:
    """A layer's RoPE settings, in the form that llama.cpp takes."""

    base: float
    linear_factor: float | None = None
    frequency_divisors: NDArray[np.float32] | None = None  # llama.cpp's rope_freqs tensor
    kind: str = "default"
    rotated: int | None = None  # the number of a head's channels that rotate, if not all
    magnitude: float = 1.0  # YaRN's attention factor

    @classmethod
    def read(
        cls,
        config: CheckpointConfig,
        head_size: int,
        remedy: str,
        *,
        for_drafter: bool = False,
        base: float | None = None,
    ) -> "Rope":
        """Reads the settings from a config. `base`, if given, replaces its rope_theta."""
        key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
        scaling = config.section(key)
        if for_drafter and isinstance(scaling.get(layer_type := _layer_type(config)), dict):
            scaling = scaling.section(layer_type)
        settings = config.overlaid("rope_parameters").with_values(scaling)
        base = base or settings.number("rope_theta", DEFAULT_BASE)
        kind = scaling.get("rope_type", scaling.get("type", "default"))
        per_layer = any(isinstance(value, dict) for value in scaling.values.values())
        if per_layer or kind not in (_DRAFTER_KINDS if for_drafter else _TARGET_KINDS):
            raise config.unsupported(key, remedy)
        size = rotated_channels(settings, head_size)
        if not for_drafter and (scaling.get("mrope_section") or size != head_size):
            raise config.unsupported(key, remedy)

        factor = scaling.number("factor") if kind == "linear" else None
        divisors, magnitude = None, 1.0
        if kind == "llama3":
            divisors = _llama3_divisors(scaling, base, size)
        elif kind == "yarn":
            divisors, magnitude = _yarn(scaling, base, size, config.count("max_position_embeddings", 2048))
        return cls(base, factor, divisors, kind, None if size == head_size else size, magnitude)

    def metadata(self) -> Metadata:
        """Returns the GGUF metadata, with keys that lack the architecture's prefix."""
        values = {"rope.freq_base": metadata.number(self.base)}
        if self.linear_factor is not None:
            values["rope.scaling.type"] = metadata.text("linear")
            values["rope.scaling.factor"] = metadata.number(self.linear_factor)
        if self.magnitude != 1:
            values["rope.scaling.attn_factor"] = metadata.number(self.magnitude)
        return values


def _layer_type(config: CheckpointConfig) -> str:
    kinds = config.get("layer_types")
    return str(kinds[0]) if isinstance(kinds, list) and kinds else "full_attention"


def rotated_channels(settings: CheckpointConfig, head_size: int) -> int:
    """Returns how many of a head's channels RoPE rotates."""
    key = next(
        (key for key in ("partial_rotary_factor", "rotary_pct", "rotary_dim") if settings.get(key)), None
    )
    if key is None:
        return head_size
    size = settings.count(key) if key == "rotary_dim" else int(head_size * settings.number(key))
    if size % 2 or not 0 < size <= head_size:
        raise settings.invalid(key, f"such that an even number of a head's {head_size} channels rotate")
    return size


def proportional_divisors(head_size: int, rotated_pairs: int) -> NDArray[np.float32]:
    """Returns the frequency divisors of Gemma 4's proportional RoPE.

    Its frequencies are those of a whole head, but only the first `rotated_pairs` pairs of channels rotate.
    """
    return np.where(np.arange(head_size // 2) < rotated_pairs, 1, _NO_ROTATION).astype(np.float32)


def _yarn(
    scaling: CheckpointConfig, base: float, size: int, length: int
) -> tuple[NDArray[np.float32], float]:
    """Returns YaRN's frequency divisors and its attention factor.

    They are computed here because llama.cpp's EAGLE-3 graph reads neither the betas, mscale nor truncate.
    """
    original = scaling.count("original_max_position_embeddings", length)
    factor = scaling.number("factor", length / original)
    if base <= 1:
        raise scaling.invalid("rope_theta", "over 1")

    def correction_dimension(key: str, turns: float) -> float:
        return size * math.log(original / (scaling.number(key, turns) * math.tau)) / (2 * math.log(base))

    def mscale(key: str | None = None) -> float:
        return 1 + 0.1 * (scaling.number(key) if key else 1) * math.log(max(factor, 1))

    low, high = correction_dimension("beta_fast", 32.0), correction_dimension("beta_slow", 1.0)
    if scaling.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, size - 1)
    ramp = np.clip((np.arange(size // 2) - low) / (high - low or 0.001), 0, 1)
    has_both = scaling.get("mscale") and scaling.get("mscale_all_dim")
    magnitude = mscale("mscale") / mscale("mscale_all_dim") if has_both else mscale()
    return (1 / (ramp / factor + 1 - ramp)).astype(np.float32), scaling.number("attention_factor", magnitude)


def _llama3_divisors(scaling: CheckpointConfig, base: float, head_size: int) -> NDArray[np.float32]:
    """Returns Llama 3's frequency divisors.

    Low frequencies are divided by `factor`, high ones are kept, and those between are blended.
    """
    factor = scaling.number("factor", 8.0)
    low, high = scaling.number("low_freq_factor", 1.0), scaling.number("high_freq_factor", 4.0)
    if high <= low:
        raise scaling.invalid("high_freq_factor", "greater than low_freq_factor")
    # This rounds to float32 where torch does, to give the same bits as llama.cpp's converter.
    frequencies = 1 / (base ** (np.arange(0, head_size, 2) / head_size)).astype(np.float32)
    wavelengths = 1 / frequencies * (2 * np.pi)
    turns = 1 / wavelengths * scaling.count("original_max_position_embeddings", 8192)
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return np.asarray(1 / ((1 - kept) / factor + kept), dtype=np.float32)
