"""One prompt and its answer, with what the target computed for each token."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from eagle3_gguf.llama.batch import Rows

LABELS = 24  # likeliest next tokens kept for each position
_BLOCK = 32
_LEAST_LOGIT = -12.0  # below the best. What lies further down holds no probability worth counting.


@dataclass(frozen=True)
class Record:
    """A row for each token. Taps are kept as llama.cpp multiplies them: 8 bits, with a scale for a block."""

    tokens: NDArray[np.int32]
    codes: NDArray[np.int8]
    scales: NDArray[np.float16]
    labels: NDArray[np.int32]  # the likeliest next tokens, best first
    probabilities: NDArray[np.float16]

    def __len__(self) -> int:
        return len(self.tokens)

    def arrays(self) -> dict[str, NDArray[Any]]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def __getitem__(self, rows: slice) -> "Record":
        return Record(**{name: array[rows] for name, array in self.arrays().items()})

    @classmethod
    def join(cls, parts: Sequence["Record"]) -> "Record":
        names = [field.name for field in fields(cls)]
        return cls(**{name: np.concatenate([getattr(part, name) for part in parts]) for name in names})

    @classmethod
    def of(cls, tokens: Sequence[int], features: Rows, width: int, logits: Sequence[Rows]) -> "Record":
        """`features` holds taps of that `width` side by side."""
        blocks = features.reshape(len(features), -1, block_size(width))
        scales = (np.abs(blocks).max(axis=2) / 127).clip(1e-7, 65000).astype(np.float16)
        codes = np.rint(blocks / scales[..., None]).clip(-127, 127).astype(np.int8).reshape(features.shape)
        labels, probabilities = zip(*map(_likeliest, logits), strict=True)
        return cls(np.array(tokens, np.int32), codes, scales, np.stack(labels), np.stack(probabilities))

    def features(self) -> Rows:
        blocks = self.codes.reshape(*self.scales.shape, -1).astype(np.float32)
        blocks *= self.scales.astype(np.float32)[..., None]
        return blocks.reshape(self.codes.shape)


@dataclass(frozen=True)
class Sample:
    record: Record
    prompt_length: int
    key: int  # of the prompt


def prompt_key(tokens: Sequence[int]) -> int:
    digest = hashlib.sha256(np.array(tokens, "<i4").tobytes()).digest()
    return int.from_bytes(digest[:8], "little") >> 1


def bytes_per_token(taps: int, width: int) -> int:
    return 4 + taps * (width + 2 * width // block_size(width)) + 6 * LABELS


def block_size(width: int) -> int:
    return math.gcd(width, _BLOCK)


def _likeliest(logits: Rows) -> tuple[NDArray[np.int32], NDArray[np.float16]]:
    peak = logits.max()
    near = np.flatnonzero(logits >= peak + _LEAST_LOGIT)
    weights = np.exp(logits[near] - peak)
    best = np.argpartition(-weights, LABELS)[:LABELS] if len(near) > LABELS else np.arange(len(near))
    best = best[np.argsort(-weights[best], kind="stable")]
    labels, probabilities = np.full(LABELS, near[best[0]], np.int32), np.zeros(LABELS, np.float16)
    labels[: len(best)], probabilities[: len(best)] = near[best], weights[best] / weights.sum()
    return labels, probabilities
