"""Rotary position settings, in the old and new spellings of transformers."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from eagle3_convert import metadata
from eagle3_convert.config import Config
from eagle3_convert.gguf_header import Metadata

DEFAULT_BASE = 10000.0


@dataclass(frozen=True)
class Rope:
    base: float
    linear_factor: float | None = None
    frequency_divisors: NDArray[np.float32] | None = None  # llama.cpp's rope_freqs tensor

    @classmethod
    def read(cls, config: Config, head_size: int, remedy: str) -> "Rope":
        key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
        scaling = config.section(key)
        base = config.overlaid("rope_parameters").overlaid(key).number("rope_theta", DEFAULT_BASE)
        kind = scaling.get("rope_type", scaling.get("type", "default"))
        per_layer = any(isinstance(value, dict) for value in scaling.values.values())
        if per_layer or scaling.get("mrope_section") or kind not in ("default", "linear", "llama3"):
            raise config.unsupported(key, remedy)
        if scaling.get("partial_rotary_factor", 1) != 1:
            raise scaling.unsupported("partial_rotary_factor", remedy)
        if kind == "linear":
            return cls(base, linear_factor=scaling.number("factor"))
        if kind == "llama3":
            return cls(base, frequency_divisors=_llama3_divisors(scaling, base, head_size))
        return cls(base)

    def metadata(self) -> Metadata:
        values = {"rope.freq_base": metadata.number(self.base)}
        if self.linear_factor is not None:
            values["rope.scaling.type"] = metadata.text("linear")
            values["rope.scaling.factor"] = metadata.number(self.linear_factor)
        return values


def _llama3_divisors(scaling: Config, base: float, head_size: int) -> NDArray[np.float32]:
    """Slow channels are stretched by `factor`, fast ones are kept, and those between are blended."""
    factor = scaling.number("factor", 8.0)
    low, high = scaling.number("low_freq_factor", 1.0), scaling.number("high_freq_factor", 4.0)
    if high <= low:
        raise scaling.invalid("high_freq_factor", "greater than low_freq_factor")
    # Rounded to float32 at the steps where torch rounds, to give the same bits as llama.cpp's converter.
    frequencies = 1 / (base ** (np.arange(0, head_size, 2) / head_size)).astype(np.float32)
    wavelengths = 1 / frequencies * (2 * np.pi)
    turns = 1 / wavelengths * scaling.count("original_max_position_embeddings", 8192)
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return np.asarray(1 / ((1 - kept) / factor + kept), dtype=np.float32)
