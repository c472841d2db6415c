"""Reads a GGUF's weights as floats, a few rows at a time, whatever their quantisation."""

import hashlib
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType, dequantize
from numpy.typing import NDArray

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.readers.gguf_header import GgufHeader, GgufTensor, read_header, read_part, split_names

EMBEDDING, HEAD = "token_embd.weight", "output.weight"
_SLICES, _SLICE_BYTES = 8, 4096


class GgufRows:
    """A reader of the tensors in a GGUF, which may be split into several files."""

    def __init__(self, path: Path, header: GgufHeader | None = None) -> None:
        self.header = header or read_header(path)
        self._parts = dict.fromkeys(self.header.tensors, path)
        if self.header.get("split.count", 0) not in (0, 1):
            for part in map(path.with_name, split_names(path.name)[1:]):
                self._parts |= dict.fromkeys(read_part(part).tensors, part)

    @property
    def head(self) -> str:
        """Returns the name of the output matrix, which is the embedding in a model that ties the two."""
        return HEAD if HEAD in self.header.tensors else EMBEDDING

    def tensor(self, name: str) -> GgufTensor:
        if name not in self.header.tensors:
            raise Eagle3Error(f"{self.header.name} has no {name}. Pass the GGUF of a text model.")
        return self.header.tensors[name]

    def raw(self, name: str) -> NDArray[np.uint8]:
        """Returns a tensor's bytes, mapped from the file."""
        tensor = self.tensor(name)
        return np.memmap(self._parts[name], np.uint8, "r", tensor.offset, tensor.end - tensor.offset)

    def read(
        self, name: str, rows: Sequence[int] | NDArray[np.integer] | slice = slice(None)
    ) -> NDArray[np.float32]:
        """Returns the given rows of a tensor, dequantised."""
        kind, shape = self.tensor(name).type, self.tensor(name).shape
        try:
            data = np.array(self.raw(name).reshape(math.prod(shape[:-1]), -1)[rows])
            values: NDArray[np.float32] = dequantize(data, GGMLQuantizationType(kind))
        except (NotImplementedError, ValueError) as error:
            raise Eagle3Error(
                f"{self.header.name} stores {name} in a type ({kind}) that the gguf package cannot read. "
                "Use another quantisation."
            ) from error
        return values.astype(np.float32, copy=False)

    def drafted_tokens(self, vocabulary_size: int) -> NDArray[np.int64]:
        """Returns the target's token id for each row of this drafter's head."""
        has_map = "d2t" in self.header.tensors
        return np.array(self.raw("d2t").view("<i8")) if has_map else np.arange(vocabulary_size)

    def identity(self) -> str:
        """Returns a hash of slices of every tensor, which tells apart any two fine-tunes or quantisations.

        The names of the file and of the model play no part.
        """
        digest = hashlib.sha256()
        for name, tensor in sorted(self.header.tensors.items()):
            digest.update(f"{name} {tensor.shape} {tensor.type}".encode())
            if size := tensor.end - tensor.offset:
                data = self.raw(name)
                for start in range(0, size, math.ceil(size / _SLICES)):
                    digest.update(data[start : start + _SLICE_BYTES].tobytes())
        return digest.hexdigest()[:32]
