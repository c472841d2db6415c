"""This module stores one target's samples in a folder of shards.

Each shard is a safetensors file, which is written whole or not at all.
"""

import json
import secrets
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.files.outputs import atomic_output
from eagle3_gguf.training.samples import TokenRows, TrainingSample

SHARD_VERSION = 1
_FORMAT = "eagle3-gguf shard"
_PATTERN = "shard-*.safetensors"


@dataclass(frozen=True)
class Origin:
    """The target and the taps that produced some samples. Only `name` may differ within a folder."""

    identity: str  # a digest of the target's weights, in the quantisation that ran
    name: str
    taps: list[int]


@dataclass(frozen=True)
class Shard:
    """The index of one shard. Its rows stay on disk until a sample is read."""

    path: Path
    origin: Origin
    seconds: float  # the time that collecting it took
    lengths: NDArray[np.int64]
    prompt_lengths: NDArray[np.int64]
    keys: NDArray[np.int64]

    @classmethod
    def open(cls, path: Path) -> "Shard":
        try:
            with safe_open(path, "np") as file:
                metadata = file.metadata() or {}
                if metadata["format"] != _FORMAT:
                    raise ValueError("it has another format")
                if (version := int(metadata["version"])) > SHARD_VERSION:
                    raise Eagle3Error(
                        f"{path} has format version {version}, which is new. Update eagle3-gguf."
                    )
                index = [file.get_tensor(name) for name in ("lengths", "prompt_lengths", "keys")]
                if any(
                    file.get_slice(each.name).get_shape()[0] != index[0].sum() for each in fields(TokenRows)
                ):
                    raise ValueError("its rows and its index disagree")
                return cls(path, Origin(**json.loads(metadata["origin"])), float(metadata["seconds"]), *index)
        except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
            raise Eagle3Error(
                f"{path} is not a readable shard ({error}). Delete it, and its prompts are answered again."
            ) from error

    def read(self, number: int) -> TrainingSample:
        start = int(self.lengths[:number].sum())
        rows = slice(start, start + int(self.lengths[number]))
        with safe_open(self.path, "np") as file:
            record = TokenRows(**{each.name: file.get_slice(each.name)[rows] for each in fields(TokenRows)})
        return TrainingSample(record, int(self.prompt_lengths[number]), int(self.keys[number]))

    def labels_after(self, opening: int) -> tuple[NDArray[np.int32], NDArray[np.float16]]:
        """Returns the labels and their probabilities, except for each sample's first `opening` tokens."""
        kept = np.concatenate([np.arange(length) >= opening for length in self.lengths])
        with safe_open(self.path, "np") as file:
            return file.get_tensor("labels")[kept], file.get_tensor("probabilities")[kept]


def open_shards(folder: Path) -> list[Shard]:
    return [Shard.open(path) for path in sorted(folder.glob(_PATTERN))]


class ShardFolder:
    """A folder of shards to read and to add to. It refuses shards from another target or other taps."""

    def __init__(self, folder: Path, origin: Origin) -> None:
        self.folder, self.origin = folder, origin
        self.shards = open_shards(folder)
        for shard in self.shards:
            if shard.origin.identity != origin.identity:
                raise Eagle3Error(
                    f"{folder} holds the answers of another target or quantisation ({shard.origin.name}), "
                    f"not of {origin.name}. Choose another folder with --data."
                )
            if shard.origin.taps != origin.taps:
                raise Eagle3Error(
                    f"{folder} holds the taps {shard.origin.taps}, and this drafter needs {origin.taps}. "
                    "Choose another folder with --data."
                )

    def add(self, samples: Sequence[TrainingSample], seconds: float) -> None:
        """Writes the samples as a new shard. `seconds` is the time that collecting them took."""
        index = {
            "lengths": [len(sample.record) for sample in samples],
            "prompt_lengths": [sample.prompt_length for sample in samples],
            "keys": [sample.key for sample in samples],
        }
        arrays = TokenRows.join([sample.record for sample in samples]).arrays()
        arrays |= {name: np.array(values, np.int64) for name, values in index.items()}
        metadata = {"version": SHARD_VERSION, "origin": json.dumps(asdict(self.origin)), "seconds": seconds}
        data = save(arrays, {"format": _FORMAT} | {key: str(value) for key, value in metadata.items()})
        # The random part keeps a number from being used twice after a shard is deleted.
        path = self.folder / _PATTERN.replace("*", f"{len(self.shards):05}-{secrets.token_hex(3)}")
        with atomic_output(path, len(data)) as partial:
            partial.write_bytes(data)
        self.shards.append(Shard.open(path))

    @property
    def keys(self) -> set[int]:
        return {key for shard in self.shards for key in shard.keys.tolist()}

    @property
    def answers(self) -> int:
        """The number of samples whose answer is not empty."""
        return sum(int((shard.lengths > shard.prompt_lengths).sum()) for shard in self.shards)

    @property
    def tokens(self) -> int:
        return sum(int(shard.lengths.sum()) for shard in self.shards)

    @property
    def longest(self) -> int:
        """The number of tokens in the longest sample."""
        return max(int(shard.lengths.max()) for shard in self.shards)

    @property
    def seconds(self) -> float:
        return sum(shard.seconds for shard in self.shards)
