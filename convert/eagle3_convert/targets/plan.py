"""The plan of a target's GGUF, which starts as Llama's and is then changed by its family's traits."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from gguf import GGMLQuantizationType as TensorType
from numpy.typing import NDArray

from eagle3_convert.readers.config import CheckpointConfig
from eagle3_convert.readers.gguf_header import Metadata
from eagle3_convert.readers.manifest import TensorEntry
from eagle3_convert.readers.weights import Weight
from eagle3_convert.transformer.layer import LayerSettings

# A rewrite takes one tensor of the checkpoint, and returns the tensors that are written in its place.
Rewrite = Callable[[TensorEntry, Weight], list[tuple[TensorEntry, Weight]]]


def layer_prefix(block: int) -> str:
    return f"model.layers.{block}."


@dataclass
class TargetPlan:
    """What a target's config says about its GGUF. It is complete before any weights are fetched."""

    config: CheckpointConfig
    remedy: str  # what to tell the user about an unsupported setting
    layer: LayerSettings
    layers: list[list[TensorEntry]]  # the tensors that the checkpoint must hold for each layer
    settings: Metadata  # keys without the architecture's prefix
    derived: dict[str, NDArray[np.float32]]
    rewrites: list[Rewrite] = field(default_factory=list)
    # This maps a tensor's name to the one that a text-only checkpoint gives it, or to None to leave it out.
    rename: Callable[[str], str | None] = str

    def add_to_layers(
        self, source: str, name: str, shape: tuple[int, ...], type: TensorType | None = None
    ) -> None:
        """Adds a tensor to every layer. Both of its names lack the layer's prefix."""
        for block, entries in enumerate(self.layers):
            entries.append(TensorEntry(layer_prefix(block) + source, f"blk.{block}.{name}", shape, type=type))

    def remove_from_layers(self, *names: str) -> None:
        """Removes weights from every layer, by GGUF names such as `ffn_gate`."""
        for block, entries in enumerate(self.layers):
            removed = {f"blk.{block}.{name}.weight" for name in names}
            entries[:] = [entry for entry in entries if entry.name not in removed]


@dataclass(frozen=True)
class Trait:
    """One way in which a family differs from Llama."""

    apply: Callable[[TargetPlan], None]
    settings: tuple[str, ...]  # the config's keys that it handles, which would otherwise be refused


def trait(*settings: str) -> Callable[[Callable[[TargetPlan], None]], Trait]:
    """Makes a `Trait` of a function, which must convert or refuse every value of these `settings`."""
    return lambda apply: Trait(apply, settings)
