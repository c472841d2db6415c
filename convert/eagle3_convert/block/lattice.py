"""Plans the tensors that DFlash2 adds to DFlash: a convolution around each sublayer, and a selector.

The selector scores a lattice. Each row of a block has a few candidates, and each candidate gets a score after
every candidate of the row before. LiLiCorr has such a lattice too, and may have the same convolutions.
"""

from dataclasses import dataclass, field

from gguf import GGMLQuantizationType as TensorType

from eagle3_convert.readers.config import CheckpointConfig
from eagle3_convert.readers.gguf_header import Metadata
from eagle3_convert.readers.manifest import TensorEntry
from eagle3_convert.writers import metadata

SELECTOR = "candidate_selector."


@dataclass(frozen=True)
class Addition:
    """The tensors and the metadata of one part of a drafter."""

    entries: list[TensorEntry] = field(default_factory=list)
    settings: Metadata = field(default_factory=dict)  # keys without the architecture's prefix


def candidate_count(config: CheckpointConfig, key: str) -> int:
    """Returns the number of candidates in each row. llama.cpp packs a row's scores into one hidden state."""
    count, width = config.count(key), config.count("hidden_size")
    if count * (count + 1) > width or count > config.count("vocab_size"):
        raise config.invalid(key, f"a k that is within the vocabulary, and for which k(k + 1) <= {width}")
    return count


def convolutions(config: CheckpointConfig, layers: int) -> Addition:
    """Returns the convolutions over a block's rows. Each has a side before its sublayer, and one after."""
    width, kernel, group = map(config.count, ("hidden_size", "conv_kernel_size", "conv_group_size"))
    if width % group:
        raise config.invalid("conv_group_size", f"a divisor of hidden_size ({width})")
    entries = []
    for index in range(layers):
        for own, kind in (("attention", "attn"), ("mlp", "ffn")):
            source, name = f"layers.{index}.{own}_conv.", f"blk.{index}.{kind}_conv_"
            entries += [
                TensorEntry(f"{source}base_kernel", f"{name}base", (2, kernel, width), type=TensorType.F32),
                TensorEntry(
                    f"{source}kernel_projection.weight",
                    f"{name}proj.weight",
                    (2 * kernel * width // group, width),
                ),
            ]
    return Addition(
        entries, {"conv_kernel_size": metadata.count(kernel), "conv_group_size": metadata.count(group)}
    )


def selector(config: CheckpointConfig) -> Addition:
    """Returns DFlash2's selector."""
    width, vocabulary, rank = map(config.count, ("hidden_size", "vocab_size", "selector_rank"))
    entries = [
        TensorEntry(f"{SELECTOR}{role}_codebook", f"selector_{role}.weight", (vocabulary, rank))
        for role in ("predecessor", "successor")
    ]
    entries.append(
        TensorEntry(f"{SELECTOR}hidden_projection.weight", "selector_hidden.weight", (rank, width))
    )
    count = candidate_count(config, "selector_top_k")
    return Addition(entries, {"selector_rank": metadata.count(rank), "selector_top_k": metadata.count(count)})
