"""This module builds the drafter's embedding and head, which are frozen projections of the target's own."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from eagle3_convert.readers.gguf_rows import EMBEDDING, GgufRows

# 0.5 would give every direction the same variance. Somewhat less trains faster and quantises better.
_WHITENING = 0.35
_LOGIT_SPREAD = 2.0  # the scale of the head's logits, for a state of unit scale
_CHUNK = 4096


@dataclass(frozen=True)
class Tables:
    """The drafter's embedding and head, in half precision because they are as long as the vocabulary."""

    embedding: Tensor
    head: Tensor
    tokens: Tensor  # the target's token id for each row of the head, in ascending order

    def to(self, device: torch.device) -> "Tables":
        return Tables(self.embedding.to(device), self.head.to(device), self.tokens.to(device))


class TargetTable:
    """The target's embedding or head, centred on its mean. `weights` say how much each token counts."""

    def __init__(self, target: GgufRows, name: str, weights: Tensor) -> None:
        self._target, self._name = target, name
        self.fractions = (weights + 0.05).sqrt() / (weights + 0.05).sqrt().sum()
        self._mean = torch.zeros(())  # `_chunks` subtracts this, so the next line reads the rows as stored.
        self._mean = torch.stack([self.fractions[at] @ rows for at, rows in self._chunks()]).sum(0)
        self.covariance = torch.zeros(len(self._mean), len(self._mean))
        for at, rows in self._chunks():
            self.covariance.addmm_(rows.T * self.fractions[at], rows)

    def _chunks(self) -> Iterator[tuple[slice, Tensor]]:
        for start in range(0, len(self.fractions), _CHUNK):
            at = slice(start, min(start + _CHUNK, len(self.fractions)))
            yield at, torch.from_numpy(self._target.read(self._name, at)) - self._mean

    def projected(self, projection: Tensor) -> Tensor:
        return torch.cat([(rows @ projection).half() for _, rows in self._chunks()])

    def covariance_with(self, table: Tensor) -> Tensor:
        """Returns the weighted cross-covariance with `table`, which has a row for every token."""
        total = torch.zeros(len(self._mean), table.shape[1])
        for at, rows in self._chunks():
            total.addmm_(rows.T * self.fractions[at], table[at].float())
        return total

    def main_directions(self, width: int) -> Tensor:
        """Returns the projection onto the first `width` principal components, with unit mean variance."""
        variances, directions = (each[..., -width:] for each in torch.linalg.eigh(self.covariance))
        gains = (variances.clamp(min=0) + 0.05 * variances.mean()) ** -_WHITENING
        projection: Tensor = directions * gains / (variances * gains**2).mean().sqrt()
        return projection


def likeliest_tokens(weights: Tensor, count: int) -> Tensor:
    """Returns the ids of the `count` most frequent tokens, in ascending order.

    Tokenizers number their tokens roughly by falling frequency, which ranks those that were never seen.
    """
    prior = 1e3 / (torch.arange(len(weights)) + 1e3)
    return (weights + prior).topk(min(count, len(weights))).indices.sort().values


def head_of(table: Tensor, tokens: Tensor) -> Tensor:
    """Returns the rows of `table` for `tokens`, scaled to serve as a head."""
    return table[tokens] * (_LOGIT_SPREAD / math.sqrt(table.shape[1]))


def new_tables(target: GgufRows, weights: Tensor, width: int, vocabulary: int) -> Tables:
    """Returns the tables of a new drafter of that `width`, whose head covers `vocabulary` tokens."""
    outputs = TargetTable(target, target.head, weights)
    # A rotation spreads the strong directions over all channels, so that any few of them tell tokens apart.
    rotation = torch.linalg.qr(torch.randn(width, width)).Q
    embedding = whole_head = outputs.projected(outputs.main_directions(width) @ rotation)
    if target.head != EMBEDDING:
        # Rotate the embedding to resemble the head, so that passing a token's embedding on makes that token
        # likely.
        inputs = TargetTable(target, EMBEDDING, weights)
        projection = inputs.main_directions(width)
        left, _, right = torch.linalg.svd(projection.T @ inputs.covariance_with(whole_head))
        embedding = inputs.projected(projection @ left @ right)
    tokens = likeliest_tokens(weights, vocabulary)
    return Tables(embedding, head_of(whole_head, tokens), tokens)
