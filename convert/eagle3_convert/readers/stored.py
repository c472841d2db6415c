"""Says where a tensor's values lie in a file, and reads any part of them without holding the rest."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.files.inputs import DOWNLOAD_AGAIN, open_input

# This maps safetensors' name for a type to the NumPy type that stores it.
_STORAGE_TYPES = {
    "F64": "f8",
    "F32": "f4",
    "F16": "f2",
    "BF16": "u2",
    "F8_E4M3": "u1",
    "F8_E5M2": "u1",
    "F8_E8M0": "u1",
    "I64": "i8",
    "I32": "i4",
    "I16": "i2",
    "I8": "i1",
    "U8": "u1",
    "BOOL": "u1",
}
_MAX_OVERREAD = 2  # One read may cover this many times the values that are wanted from it.


def item_size(kind: str) -> int:
    """Returns the bytes that one value of a type takes, or 1 for a type that cannot be read."""
    return np.dtype(_STORAGE_TYPES.get(kind, "u1")).itemsize


@dataclass(frozen=True)
class StoredTensor:
    """The place and layout of a tensor in a file. As in torch, its values need not be adjacent."""

    path: Path
    type: str
    offset: int  # of the first value, in bytes
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in values
    big_endian: bool = False

    @classmethod
    def contiguous(cls, path: Path, kind: str, offset: int, shape: tuple[int, ...]) -> "StoredTensor":
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return cls(path, kind, offset, shape, strides)

    def sliced(self, axis: int, start: int, stop: int) -> "StoredTensor":
        """Returns the part from `start` to `stop` along an axis. A scalar counts as a vector of one value."""
        shape, strides = list(self.shape or (1,)), self.strides or (1,)
        shape[axis] = max(0, min(stop, shape[axis]) - start)
        offset = self.offset + start * strides[axis] * item_size(self.type)
        return replace(self, offset=offset, shape=tuple(shape), strides=strides)

    def read(self) -> NDArray[Any]:
        """Returns the values as a contiguous array. Types that NumPy lacks come as unsigned integers."""
        native = np.dtype(_STORAGE_TYPES[self.type])
        if 0 in self.shape:
            return np.empty(self.shape, native)
        starts, length, strides = self._runs()
        runs = np.empty((len(starts), length * native.itemsize), np.uint8)
        with open_input(self.path) as file:
            for start, run in zip(starts, runs, strict=True):
                file.seek(self.offset + start * native.itemsize)
                if file.readinto(run) != len(run):  # type: ignore[attr-defined]
                    raise Eagle3Error(f"{self.path} is cut short. {DOWNLOAD_AGAIN}")
        stored = native.newbyteorder(">" if self.big_endian else "<")
        values = np.ndarray(self.shape, stored, runs, strides=[step * native.itemsize for step in strides])
        return values.astype(native, order="C", copy=False)

    def _runs(self) -> tuple[list[int], int, list[int]]:
        """Divides the tensor into runs of nearby values, each of which is read at once.

        It returns where each run starts, the length of a run, and the tensor's strides once the runs are laid
        end to end. All three are counted in values.
        """
        starts, length, wanted, strides = np.zeros(1, np.int64), 1, 1, [0] * len(self.shape)
        for axis in sorted(range(len(self.shape)), key=self.strides.__getitem__):
            size, stride = self.shape[axis], self.strides[axis]
            if size == 1:
                continue
            if len(starts) == 1 and length + (size - 1) * stride <= _MAX_OVERREAD * wanted * size:
                strides[axis], length, wanted = stride, length + (size - 1) * stride, wanted * size
            else:
                strides[axis] = len(starts) * length
                starts = np.add.outer(np.arange(size, dtype=np.int64) * stride, starts).ravel()
        return starts.tolist(), length, strides
