"""Describes the layers of a block drafter that follows Qwen3. Families that differ a little subclass them."""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from eagle3_convert.block.common import REMEDY, without
from eagle3_convert.readers.config import CheckpointConfig
from eagle3_convert.readers.gguf_header import Metadata
from eagle3_convert.readers.manifest import TensorEntry
from eagle3_convert.readers.weights import Weight
from eagle3_convert.transformer.layer import LayerSettings

_SINKS = "self_attn.attention_sink_bias"
_ROTATED = tuple(
    f"self_attn.{x}_{part}" for x in "qk" for part in ("proj.weight", "proj.bias", "norm.weight")
)


@dataclass(frozen=True)
class Qwen3Layers:
    """The settings and tensors of a drafter's layers."""

    config: CheckpointConfig
    sizes: LayerSettings
    # Whether a DSpark drafter keeps a head of the whole vocabulary, instead of borrowing the target's.
    keeps_whole_head: ClassVar[bool] = False
    suits_own_graph: ClassVar[bool] = True  # whether our own graph can run them, which biases require

    @classmethod
    def read(cls, config: CheckpointConfig, rope_base: float | None) -> "Qwen3Layers":
        # These two keys mean something else in a target, where they are refused.
        plain = without(config, "is_causal", "final_logit_softcapping")
        return cls(config, LayerSettings.read(plain, REMEDY, for_drafter=True, rope_base=rope_base))

    def as_qwen3(self, weights: dict[str, Weight]) -> dict[str, Weight]:
        """Returns the checkpoint's weights with the names and the meaning that Qwen3's have."""
        return weights

    def metadata(self) -> Metadata:
        """Returns the GGUF metadata, with keys that lack the architecture's prefix."""
        return self.sizes.metadata()

    def entries(self, index: int, weights: dict[str, Weight]) -> list[TensorEntry]:
        """Lists the tensors of one layer."""
        prefix, sizes = f"layers.{index}.", self.sizes
        entries = sizes.entries(prefix, index, input_width=sizes.width, interleave=False)
        entries += sizes.head_norms(prefix, index)
        # A config can ask for sinks in a model where only some layers have them.
        lacks_all = self.config.flag("attention_sink_bias") and not any(_SINKS in key for key in weights)
        if lacks_all or prefix + _SINKS in weights:
            entries.append(TensorEntry(prefix + _SINKS, f"blk.{index}.attn_sinks.weight", (sizes.heads,)))
        return entries

    def in_neox_order(self, weights: dict[str, Weight]) -> dict[str, Weight]:
        """Returns checked weights in the order of llama.cpp's graph, which rotates a head's two halves.

        If the drafter rotates adjacent channels instead, the even ones move ahead of the odd ones.
        """
        if self.config.get("rope_is_neox_style") is None or self.config.flag("rope_is_neox_style"):
            return weights
        size = self.sizes.head_size
        rotated = self.sizes.rope.rotated or size
        order = np.r_[0:rotated:2, 1:rotated:2, rotated:size]
        return weights | {
            key: Weight(weight.shape, weight.type, partial(_read_reordered, weight, order))
            for key, weight in weights.items()
            if key.endswith(_ROTATED)
        }


def _read_reordered(weight: Weight, order: NDArray[np.intp], start: int, stop: int) -> NDArray[Any]:
    """Reads rows of a weight in which each head's rows are taken in the given order."""
    heads, channels = np.divmod(np.arange(start, stop), len(order))
    sources = heads * len(order) + order[channels]
    first = int(sources.min())
    rows: NDArray[Any] = weight.read_rows(first, int(sources.max()) + 1)[sources - first]
    return rows
