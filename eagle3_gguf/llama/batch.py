"""The input of one llama.cpp call."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from eagle3_gguf.kernels.cell_map import BatchSpan

Rows = NDArray[np.float32]


@dataclass
class Batch:
    """The tokens of one pass. Each belongs to one or more lanes, which llama.cpp calls sequence ids."""

    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    lanes: list[Sequence[int]] = field(default_factory=list)
    outputs: list[bool] = field(default_factory=list)
    # Each sequence's span of the batch. With it, our kernels sum attention in the order of the positions.
    shares: list[BatchSpan] = field(default_factory=list)
    # A device sends back at least this many of each row's likeliest tokens.
    top_k: int = 0

    def __len__(self) -> int:
        return len(self.tokens)

    def add(self, token: int, position: int, lanes: Sequence[int], *, output: bool) -> None:
        self.tokens.append(token)
        self.positions.append(position)
        self.lanes.append(lanes)
        self.outputs.append(output)

    def extend(self, tokens: Sequence[int], start: int, lanes: Sequence[int], *, output: bool) -> None:
        self.tokens += tokens
        self.positions += range(start, start + len(tokens))
        self.lanes += [lanes] * len(tokens)
        self.outputs += [output] * len(tokens)
