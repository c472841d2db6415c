"""Streams checked tensors into a GGUF, a few rows at a time."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGML_QUANT_VERSION, GGUFWriter, LlamaFileType, quantize
from gguf import GGMLQuantizationType as TensorType
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import Progress

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.files.outputs import atomic_output
from eagle3_convert.files.text import valid_text
from eagle3_convert.readers.gguf_header import BLOCK_SIZES, GgufHeader, GgufTensor, Metadata
from eagle3_convert.readers.manifest import TensorEntry
from eagle3_convert.readers.weights import ENCODED, Weight
from eagle3_convert.writers import metadata

OUTPUT_TYPES = {
    "f32": (TensorType.F32, LlamaFileType.ALL_F32),
    "f16": (TensorType.F16, LlamaFileType.MOSTLY_F16),
    "bf16": (TensorType.BF16, LlamaFileType.MOSTLY_BF16),
    "q8_0": (TensorType.Q8_0, LlamaFileType.MOSTLY_Q8_0),
    "q4_0": (TensorType.Q4_0, LlamaFileType.MOSTLY_Q4_0),
}
DEFAULT_OUTPUT_TYPE = "q8_0"

# This many values stay in the CPU's cache, which doubles the speed of quantising.
_VALUES_AT_ONCE = 1 << 18
_HALF_MAX = float(np.finfo(np.float16).max)
# The quantised types store their scales as 16-bit floats, which bounds the values that they can hold.
_LARGEST_VALUE = {TensorType.F16: _HALF_MAX, TensorType.Q8_0: 127 * _HALF_MAX, TensorType.Q4_0: 8 * _HALF_MAX}

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Conversion:
    """The plan of one GGUF: its metadata, its tensors, and the checkpoint's weights that fill them."""

    name: str
    architecture: str
    settings: Metadata  # keys without the architecture's prefix
    tokenizer: Metadata  # the tokenizer's keys, and any others that are written with no prefix added
    entries: Sequence[TensorEntry]
    weights: dict[str, Weight]
    derived: dict[str, NDArray[Any]]  # small computed tensors, written as they are

    def header(self) -> GgufHeader:
        """Returns the planned metadata and the shapes of `entries`. Their types and offsets are left as 0."""
        settings = {f"{self.architecture}.{key}": value for key, value in self.settings.items()}
        settings |= self.tokenizer | {"general.architecture": metadata.text(self.architecture)}
        tensors = {entry.name: GgufTensor(entry.shape, 0, 0) for entry in self.entries}
        return GgufHeader(self.name, settings, tensors)


def check_output_type(outtype: str) -> str:
    """Returns the type's name in lower case, or refuses a type that is not in `OUTPUT_TYPES`."""
    if outtype.lower() not in OUTPUT_TYPES:
        raise Eagle3Error(f"Cannot convert to {outtype}. Choose one of: {', '.join(OUTPUT_TYPES)}.")
    return outtype.lower()


def write_gguf(conversion: Conversion, output: Path, outtype: str) -> None:
    """Writes the planned GGUF atomically. `outtype` is the type of each matrix that has none of its own."""
    matrix_type, file_type = OUTPUT_TYPES[outtype]
    types = [
        _tensor_type(entry.shape, matrix_type if entry.type is None else entry.type)
        for entry in conversion.entries
    ]
    sizes = [encoded_size(entry.shape, kind) for entry, kind in zip(conversion.entries, types, strict=True)]

    writer = GGUFWriter(None, conversion.architecture)
    for key, value in _metadata(conversion, file_type).items():
        writer.add_key_value(key, value.value, value.type, value.sub_type)
    for name, array in conversion.derived.items():
        writer.add_tensor_info(name, array.shape, array.dtype, array.nbytes)
    for entry, kind, size in zip(conversion.entries, types, sizes, strict=True):
        writer.add_tensor_info(entry.name, entry.shape, np.dtype(np.float32), size, kind)

    console = Console(stderr=True)
    progress = Progress(console=console, transient=True, disable=not console.is_terminal)
    with atomic_output(output, sum(sizes)) as partial:
        logger.info("Converting %s to %s", conversion.name, outtype.upper())
        write_header(writer, partial)
        with partial.open("ab") as file, progress:
            task = progress.add_task("Tensors", total=sum(sizes))
            writer.write_padding(file, file.tell())
            for array in conversion.derived.values():
                writer.write_padding(file, file.write(array.tobytes()))
            for entry, kind, size in zip(conversion.entries, types, sizes, strict=True):
                for rows in _encode(entry, conversion.weights[entry.source], kind, conversion.name):
                    progress.advance(task, file.write(rows))
                writer.write_padding(file, size)


def _metadata(conversion: Conversion, file_type: int) -> Metadata:
    return {
        "general.type": metadata.text("model"),
        # The name comes from a path, whose bytes need not be UTF-8.
        "general.name": metadata.text(valid_text(conversion.name)),
        "general.file_type": metadata.count(file_type),
        "general.quantization_version": metadata.count(GGML_QUANT_VERSION),
        **{f"{conversion.architecture}.{key}": value for key, value in conversion.settings.items()},
        **conversion.tokenizer,
    }


def write_header(writer: GGUFWriter, path: Path) -> None:
    """Writes the metadata and the tensor list to `path`, and closes it. The caller appends the data."""
    try:
        writer.write_header_to_file(path)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()


def _tensor_type(shape: tuple[int, ...], matrix_type: TensorType) -> TensorType:
    """Returns F32 for a vector, and F16 for a matrix whose rows are not whole quantisation blocks."""
    if len(shape) == 1:
        return TensorType.F32
    block, _ = GGML_QUANT_SIZES[matrix_type]
    return TensorType.F16 if shape[-1] % block else matrix_type


def encoded_size(shape: tuple[int, ...], kind: int) -> int:
    """Returns the number of bytes that a tensor takes in a GGUF."""
    block, block_bytes = BLOCK_SIZES[kind]
    return math.prod(shape) // block * block_bytes


def _encode(entry: TensorEntry, weight: Weight, kind: TensorType, checkpoint: str) -> Iterator[bytes]:
    """Yields a tensor's bytes a few rows at a time, and refuses values that its type cannot hold."""
    # A weight may be padded, or may give a stack of matrices as the rows of one.
    if len(weight.shape) == len(entry.shape):
        weight = weight.cropped(entry.shape)
    group, (count, *row_shape) = entry.rotary_head or 1, weight.shape or entry.shape
    step = max(1, _VALUES_AT_ONCE // math.prod(row_shape) // group) * group
    for start in range(0, count, step):
        rows = weight.read_rows(start, min(start + step, count))
        if weight.type == ENCODED:
            yield rows.tobytes()
            continue
        largest = float(np.abs(rows).max())
        if not math.isfinite(largest):
            raise Eagle3Error(
                f"{entry.source} in {checkpoint} holds non-finite values (NaN or infinity). "
                "Download the checkpoint again, or use one from before its training diverged."
            )
        if largest > _LARGEST_VALUE.get(kind, math.inf):
            raise Eagle3Error(
                f"{entry.source} in {checkpoint} holds {largest:.3g}, too large for {kind.name}. "
                "Convert with --outtype bf16 or f32."
            )
        if entry.rotary_head:
            rows = _interleave(rows, entry.rotary_head, entry.rotated or entry.rotary_head)
        with np.errstate(all="ignore"):  # The inverse of a tiny scale overflows, which does no harm.
            encoded = quantize(rows, kind)
        yield encoded.tobytes()


def _interleave(rows: NDArray[np.float32], head_size: int, rotated: int) -> NDArray[np.float32]:
    """Interleaves the first `rotated` rows of each head, and leaves its other rows in place."""
    heads = rows.reshape(-1, head_size, rows.shape[-1])
    return np.concatenate(
        [interleave_rotary_rows(heads[:, :rotated], rotated), heads[:, rotated:]], 1
    ).reshape(rows.shape)


def interleave_rotary_rows(rows: NDArray[np.float32], head_size: int) -> NDArray[np.float32]:
    """Reorders the rows of a q or k matrix from transformers' RoPE layout to llama.cpp's.

    transformers rotates channel i with channel i + head_size/2, whereas llama.cpp's Llama graphs rotate
    adjacent channels.
    """
    return rows.reshape(-1, 2, head_size // 2, rows.shape[-1]).swapaxes(1, 2).reshape(rows.shape)
