"""This module streams the shards as batches. Only their indexes and one batch are ever in memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from eagle3_convert.errors import Eagle3Error
from eagle3_gguf.training.samples import MIN_SAMPLES, TokenRows, TrainingSample
from eagle3_gguf.training.shards import Shard

_HELD_OUT_FRACTION, _MAX_HELD_OUT = 0.05, 100


@dataclass(frozen=True)
class TrainingBatch:
    """Holds several samples, concatenated and aligned as the drafter sees them.

    Row p holds the hidden states at position p, the token at p + 1, and the labels for p + 2.
    """

    lengths: list[int]
    features: Tensor
    tapped_tokens: Tensor  # the token at p
    tokens: Tensor
    following: Tensor  # the text's token at p + 2, or -1 at its end
    labels: Tensor
    probabilities: Tensor
    positions: Tensor
    in_answer: Tensor

    @classmethod
    def of(cls, samples: Sequence[TrainingSample], device: torch.device) -> "TrainingBatch":
        earlier = TokenRows.join([sample.record[:-1] for sample in samples])
        later = TokenRows.join([sample.record[1:] for sample in samples])
        lengths = [len(sample.record) - 1 for sample in samples]
        positions = np.concatenate([np.arange(length) for length in lengths])
        following = np.roll(later.tokens, -1)
        following[np.cumsum(lengths) - 1] = -1
        in_answer = positions + 1 >= np.repeat([sample.prompt_length for sample in samples], lengths)
        arrays = (
            earlier.features(),
            *(ids.astype(np.int64) for ids in (earlier.tokens, later.tokens, following, later.labels)),
            later.probabilities.astype(np.float32),
            positions,
            in_answer,
        )
        return cls(lengths, *(torch.from_numpy(array).to(device) for array in arrays))


@dataclass(frozen=True)
class _Entry:
    """The location of one sample within a shard."""

    key: int
    shard: Shard
    number: int

    @property
    def answer_length(self) -> int:
        return int(self.shard.lengths[self.number] - self.shard.prompt_lengths[self.number])

    def read(self) -> TrainingSample:
        return self.shard.read(self.number)


class Corpus:
    """The samples of some shards, split into a training set and a held-out set."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        entries = (_Entry(key, shard, at) for shard in shards for at, key in enumerate(shard.keys.tolist()))
        # Keys are hashes, so their order is effectively random, and no prompt can land in both sets.
        by_key = sorted({each.key: each for each in entries if each.answer_length > 0}.items())
        if len(by_key) < MIN_SAMPLES:
            raise Eagle3Error(
                f"There are {len(by_key)} answers to learn from, and the fit needs {MIN_SAMPLES}. Give more "
                "prompts, or raise --collect-minutes or --disk-gb."
            )
        held = max(min(int(_HELD_OUT_FRACTION * len(by_key)), _MAX_HELD_OUT), 1)
        self._held_out = [entry for _, entry in by_key[:held]]
        self._training = [entry for _, entry in by_key[held:]]
        self.answer_tokens = sum(entry.answer_length for entry in self._training)
        openings = [entry.read().record.tokens for entry in self._training[:16]]
        # This counts the template's tokens that all texts start with. There is nothing to learn from those.
        self.opening = next(
            (at for at, each in enumerate(zip(*openings, strict=False)) if len(set(each)) > 1), 0
        )

    def __len__(self) -> int:
        return len(self._training)

    @property
    def trained_keys(self) -> set[int]:
        """The hashes of the training set's prompts."""
        return {entry.key for entry in self._training}

    def token_weights(self, vocabulary_size: int) -> Tensor:
        """Returns the total probability that the target gave to each token."""
        weights = np.zeros(vocabulary_size)
        for shard in {entry.shard.path: entry.shard for entry in self._training}.values():
            labels, probabilities = shard.labels_after(self.opening)
            weights += np.bincount(labels.ravel(), probabilities.ravel(), vocabulary_size)
        return torch.from_numpy(weights).float()

    def held_out(self, size: int) -> Iterator[list[TrainingSample]]:
        """Yields the held-out samples once, in batches of about `size` answer tokens."""
        return _grouped(iter(self._held_out), size)

    def batches(self, size: int, seed: int, skipped: int = 0) -> Iterator[list[TrainingSample]]:
        """Yields endless shuffled batches of about `size` answer tokens, from sample `skipped` on."""

        def entries() -> Iterator[_Entry]:
            epoch, start = divmod(skipped, len(self))
            while True:
                order = np.random.default_rng([seed, epoch]).permutation(len(self))
                yield from (self._training[index] for index in order[start:])
                epoch, start = epoch + 1, 0

        return _grouped(entries(), size)


def _grouped(entries: Iterator[_Entry], size: int) -> Iterator[list[TrainingSample]]:
    batch, answers, rows = [], 0, 0
    for entry in entries:
        batch.append(entry.read())
        answers, rows = answers + entry.answer_length, rows + len(batch[-1].record)
        if answers >= size or rows >= 4 * size:  # Long prompts with short answers must not fill the memory.
            yield batch
            batch, answers, rows = [], 0, 0
    if batch:
        yield batch
