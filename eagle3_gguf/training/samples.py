"""This module defines a training sample: a prompt and its answer, with the target's outputs for both."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from eagle3_gguf.llama.batch import Rows

LABELS = 24  # the number of likeliest next tokens that are kept for each position
MIN_SAMPLES = 4  # the fewest answers that a fit can use
_BLOCK = 32
_MIN_RELATIVE_LOGIT = -12.0  # Tokens further below the best logit hold no probability worth counting.


@dataclass(frozen=True)
class TokenRows:
    """The target's hidden states and next-token probabilities, with a row for each token.

    Hidden states are stored as llama.cpp multiplies them: as 8-bit codes, with a scale for each block.
    """

    tokens: NDArray[np.int32]
    codes: NDArray[np.int8]
    scales: NDArray[np.float16]
    labels: NDArray[np.int32]  # the likeliest next tokens, best first
    probabilities: NDArray[np.float16]

    def __len__(self) -> int:
        return len(self.tokens)

    def arrays(self) -> dict[str, NDArray[Any]]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def __getitem__(self, rows: slice) -> "TokenRows":
        return TokenRows(**{name: array[rows] for name, array in self.arrays().items()})

    @classmethod
    def join(cls, parts: Sequence["TokenRows"]) -> "TokenRows":
        names = [field.name for field in fields(cls)]
        return cls(**{name: np.concatenate([getattr(part, name) for part in parts]) for name in names})

    @classmethod
    def of(cls, tokens: Sequence[int], features: Rows, width: int, logits: Sequence[Rows]) -> "TokenRows":
        """Quantises the outputs of a pass. `features` holds the taps side by side, each `width` wide."""
        blocks = features.reshape(len(features), -1, block_size(width))
        scales = (np.abs(blocks).max(axis=2) / 127).clip(1e-7, 65000).astype(np.float16)
        codes = np.rint(blocks / scales[..., None]).clip(-127, 127).astype(np.int8).reshape(features.shape)
        labels, probabilities = zip(*map(_likeliest, logits), strict=True)
        return cls(np.array(tokens, np.int32), codes, scales, np.stack(labels), np.stack(probabilities))

    def features(self) -> Rows:
        """Returns the hidden states as float32."""
        blocks = self.codes.reshape(*self.scales.shape, -1).astype(np.float32)
        blocks *= self.scales.astype(np.float32)[..., None]
        return blocks.reshape(self.codes.shape)


@dataclass(frozen=True)
class TrainingSample:
    """One prompt and its answer."""

    record: TokenRows
    prompt_length: int
    key: int  # the hash of the prompt


def prompt_key(tokens: Sequence[int]) -> int:
    """Returns a 63-bit hash of the tokens, which is the same on every machine."""
    digest = hashlib.sha256(np.array(tokens, "<i4").tobytes()).digest()
    return int.from_bytes(digest[:8], "little") >> 1


def bytes_per_token(taps: int, width: int) -> int:
    """Returns the size of one token's row in a shard."""
    return 4 + taps * (width + 2 * width // block_size(width)) + 6 * LABELS


def block_size(width: int) -> int:
    """Returns how many channels of a hidden state have one scale."""
    return math.gcd(width, _BLOCK)


def _likeliest(logits: Rows) -> tuple[NDArray[np.int32], NDArray[np.float16]]:
    peak = logits.max()
    near = np.flatnonzero(logits >= peak + _MIN_RELATIVE_LOGIT)
    weights = np.exp(logits[near] - peak)
    best = np.argpartition(-weights, LABELS)[:LABELS] if len(near) > LABELS else np.arange(len(near))
    best = best[np.argsort(-weights[best], kind="stable")]
    labels, probabilities = np.full(LABELS, near[best[0]], np.int32), np.zeros(LABELS, np.float16)
    labels[: len(best)], probabilities[: len(best)] = near[best], weights[best] / weights.sum()
    return labels, probabilities
