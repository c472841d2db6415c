"""Reads a checkpoint's tensors a few rows at a time, from safetensors or PyTorch files."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np
from gguf.utility import SafetensorsLocal
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.files.inputs import DOWNLOAD_AGAIN, MIB, read_json_object, read_start
from eagle3_convert.readers.sources import Checkpoint
from eagle3_convert.readers.stored import StoredTensor, item_size
from eagle3_convert.readers.torch_file import read_torch_file

FLOAT_TYPES = ("F32", "F16", "BF16")
FP8_TYPES = ("F8_E4M3", "F8_E5M2")
EXPONENT_TYPES = ("F8_E8M0", "U8")  # powers of two, read as their bytes
ENCODED = "GGUF"  # the type of a weight whose rows are already the bytes to write
EXL3 = "EXL3"  # the type of a matrix that is decoded from EXL3 as it is read

MAX_INDEX_BYTES = 64 * MIB  # An index names every matrix of every expert.
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


@dataclass(frozen=True)
class Weight:
    """One tensor of a checkpoint, whose data is read only when asked for."""

    shape: tuple[int, ...]
    type: str
    read_rows: Callable[[int, int], NDArray[Any]]  # It takes start and stop, and gives floats as float32.
    stored: StoredTensor | None = None  # its place in a file, unless it is computed from other tensors
    padded_to: int | None = None  # Its true sizes may have been rounded up to multiples of this.
    encoded_bytes: int | None = None  # its size in the checkpoint, if its type and shape do not tell that

    def read(self) -> NDArray[Any]:
        return self.read_rows(0, self.shape[0])

    @property
    def bytes(self) -> int:
        """Returns the tensor's size in the checkpoint."""
        return self.encoded_bytes or math.prod(self.shape) * item_size(self.type)

    def could_be(self, axis: int, size: int) -> bool:
        """Tells whether an axis has this size, apart from any padding."""
        return self.shape[axis] in (size, size + -size % (self.padded_to or 1))

    def fits(self, shape: tuple[int, ...]) -> bool:
        """Tells whether the tensor has this shape, apart from any padding."""
        return len(shape) == len(self.shape) and all(map(self.could_be, range(len(shape)), shape))

    def cropped(self, shape: tuple[int, ...]) -> "Weight":
        """Returns the part of this shape that starts at the tensor's first value."""
        if shape == self.shape:
            return self
        kept = (slice(None), *map(slice, shape[1:]))
        return replace(
            self, shape=shape, read_rows=lambda start, stop: self.read_rows(start, stop)[kept], stored=None
        )


def joined_rows(
    read_part: Callable[[int, int, int], NDArray[Any]], part_rows: int, start: int, stop: int
) -> NDArray[Any]:
    """Reads rows of a matrix that is made of parts of `part_rows` rows each.

    `read_part` takes the number of a part, and a start and a stop within it.
    """
    pieces = [
        read_part(first // part_rows, max(start - first, 0), min(stop - first, part_rows))
        for first in range(start - start % part_rows, stop, part_rows)
    ]
    return np.concatenate(pieces)


def stacked_rows(matrices: Sequence[Weight]) -> Weight:
    """Returns matrices of one shape as a single matrix, with the rows of each below those of the last."""
    rows, columns = matrices[0].shape
    return Weight(
        (len(matrices) * rows, columns),
        matrices[0].type,
        partial(joined_rows, lambda index, start, stop: matrices[index].read_rows(start, stop), rows),
        encoded_bytes=sum(each.bytes for each in matrices),
    )


def _fp8_values(kind: str) -> NDArray[np.float32]:
    """Returns a table of the value that each of the 256 bytes has in an FP8 type."""
    codes = np.arange(256, dtype=np.uint16)
    if kind == "F8_E5M2":  # This type is the high byte of a float16.
        return (codes << 8).view(np.float16).astype(np.float32)
    # The bits are moved into a float16's fields. Its exponent's bias is greater by 8, hence the factor.
    values = ((codes & 0x80) << 8 | (codes & 0x7F) << 7).view(np.float16).astype(np.float32) * 256
    return np.where(codes & 0x7F == 0x7F, np.float32("nan"), values).astype(np.float32)


def open_weights(checkpoint: Checkpoint, prefix: str = "") -> dict[str, Weight]:
    """Returns the tensors whose names start with `prefix`.

    A shard that holds none of them is not fetched, and may be missing.
    """
    weights: dict[str, Weight] = {}
    for name in _file_names(checkpoint, prefix):
        path = checkpoint.fetch(name)
        read_start(path)  # This refuses a Git LFS pointer.
        shard = _open_safetensors(path) if name.endswith(".safetensors") else read_torch_file(path)
        if repeated := sorted(shard.keys() & weights.keys()):
            raise Eagle3Error(f"{checkpoint.argument} has {repeated[0]} in two shards. Download it again.")
        weights |= {key: as_weight(each) for key, each in shard.items()}
    # Old checkpoints store this table, which follows from the config.
    return {
        name: weight
        for name, weight in weights.items()
        if name.startswith(prefix) and not name.endswith("rotary_emb.inv_freq")
    }


def indexed_names(checkpoint: Checkpoint) -> list[str]:
    """Returns the tensor names in the index of shards, without fetching any shard.

    The list is empty if the checkpoint is not sharded.
    """
    name = _weights_or_index(checkpoint)
    return list(_read_index(checkpoint.fetch(name))) if name.endswith(".json") else []


def _weights_or_index(checkpoint: Checkpoint) -> str:
    for name in _WEIGHT_FILES:
        if found := next(filter(checkpoint.has, (name, f"{name}.index.json")), None):
            return found
    raise checkpoint.lacks(
        f"{checkpoint.argument} has no weights: expected {' or '.join(_WEIGHT_FILES)}, or an index of "
        "shards. Download the whole checkpoint."
    )


def _read_index(index: Path) -> dict[str, str]:
    shards = read_json_object(index, MAX_INDEX_BYTES).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
        raise Eagle3Error(f"{index} has no valid weight_map. {DOWNLOAD_AGAIN}")
    return shards


def _file_names(checkpoint: Checkpoint, prefix: str) -> list[str]:
    if not (found := _weights_or_index(checkpoint)).endswith(".json"):
        return [found]
    index = checkpoint.fetch(found)
    names = sorted({shard for tensor, shard in _read_index(index).items() if tensor.startswith(prefix)})
    for name in names:
        if not name == PurePosixPath(name).name == PureWindowsPath(name).name:
            raise Eagle3Error(f"{index} names {name!r}, outside its folder. Keep the shards beside it.")
        if not checkpoint.has(name):
            raise checkpoint.lacks(
                f"{checkpoint.argument} lacks the shard {name}. Download the whole checkpoint."
            )
    return names


def _open_safetensors(path: Path) -> dict[str, StoredTensor]:
    # safetensors checks the file but can't give NumPy bfloat16, so the bytes are read directly.
    try:
        with safe_open(path, "numpy"), SafetensorsLocal(path) as tensors:
            return {
                name: StoredTensor.contiguous(
                    path, tensor.dtype, tensor.data_range.offset, tuple(tensor.shape)
                )
                for name, tensor in tensors.items()
            }
    except (SafetensorError, ValueError, OSError) as error:
        raise Eagle3Error(f"{path} is cut short or damaged ({error}). {DOWNLOAD_AGAIN}") from error


def as_weight(tensor: StoredTensor) -> Weight:
    return Weight(tensor.shape, tensor.type, partial(_read_rows, tensor), tensor)


def _read_rows(tensor: StoredTensor, start: int, stop: int) -> NDArray[Any]:
    rows = tensor.sliced(0, start, stop).read()
    if tensor.type in FP8_TYPES:
        return np.asarray(_fp8_values(tensor.type)[rows])
    if tensor.type == "BF16":
        return np.asarray(rows.astype(np.uint32) << 16).view(np.float32)
    return rows.astype(np.float32, copy=False) if tensor.type in FLOAT_TYPES else rows
