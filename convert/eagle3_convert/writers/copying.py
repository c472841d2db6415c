"""Writes a GGUF from tensors that are already encoded, such as another GGUF's."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
from gguf import GGMLQuantizationType as TensorType
from gguf import GGUFWriter
from numpy.typing import NDArray

from eagle3_convert.files.inputs import MIB
from eagle3_convert.files.outputs import atomic_output
from eagle3_convert.readers.gguf_header import Metadata
from eagle3_convert.readers.gguf_rows import GgufRows
from eagle3_convert.writers.writer import encoded_size, write_header


@dataclass(frozen=True)
class EncodedTensor:
    """A tensor whose data is already in the form that a GGUF stores."""

    shape: tuple[int, ...]
    type: int  # ggml's number for it, which the gguf package may not know
    pieces: Iterable[NDArray[Any]]  # the data, in consecutive pieces

    @property
    def size(self) -> int:
        return encoded_size(self.shape, self.type)

    @classmethod
    def copied(cls, file: GgufRows, name: str) -> "EncodedTensor":
        """Returns a tensor of another GGUF, whose data is read only as it is written."""
        tensor, data = file.tensor(name), file.raw(name)
        pieces = (data[start : start + MIB] for start in range(0, len(data), MIB))
        return cls(tensor.shape, tensor.type, pieces)


def write_encoded(
    output: Path, architecture: str, settings: Metadata, tensors: Mapping[str, EncodedTensor]
) -> None:
    """Writes a GGUF atomically. The keys of `settings` are written as they are, with no prefix added."""
    writer = GGUFWriter(None, architecture)
    for key, value in settings.items():
        if key not in ("general.architecture", "general.alignment") and value.value != []:
            writer.add_key_value(key, value.value, value.type, value.sub_type)
    for name, tensor in tensors.items():
        kind = cast(TensorType, tensor.type)  # The writer only stores the number.
        writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), tensor.size, kind)
    with atomic_output(output, sum(tensor.size for tensor in tensors.values())) as partial:
        write_header(writer, partial)
        with partial.open("ab") as file:
            writer.write_padding(file, file.tell())
            for tensor in tensors.values():
                writer.write_padding(file, sum(file.write(piece.tobytes()) for piece in tensor.pieces))
