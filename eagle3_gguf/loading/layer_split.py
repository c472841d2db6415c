"""Divides a target's layers among devices when the layers differ in size."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate

from eagle3_convert.readers.gguf_header import GgufHeader
from eagle3_convert.readers.gguf_rows import EMBEDDING, HEAD
from eagle3_gguf.loading.layout import EXPERTS


def layer_sizes(header: GgufHeader, layers: int, cpu_expert_layers: int, cache_bytes: int) -> list[float]:
    """Returns the bytes that each layer takes on a device. The last of the `layers` is the head."""
    sizes = [cache_bytes / (layers - 1)] * (layers - 1) + [0.0]
    head = HEAD if HEAD in header.tensors else EMBEDDING
    for name, tensor in header.tensors.items():
        if found := re.match(r"blk\.(\d+)\.", name):
            layer = int(found[1])
            if layer < layers - 1 and not (layer < cpu_expert_layers and re.search(EXPERTS, name)):
                sizes[layer] += tensor.end - tensor.offset
        elif name == head:
            sizes[-1] += tensor.end - tensor.offset
    return sizes


def layer_counts(sizes: Sequence[float], rooms: Sequence[float]) -> tuple[float, ...]:
    """Returns how many layers each device takes, so that its bytes are in proportion to its room."""
    middles = [end - size / 2 for end, size in zip(accumulate(sizes), sizes, strict=True)]
    ends = [bisect_left(middles, sum(sizes) * room / sum(rooms)) for room in accumulate(rooms[:-1])]
    return tuple(end - start for start, end in zip([0, *ends], [*ends, len(sizes)], strict=True))
