"""Reads a GGUF's metadata and tensor list.

`gguf.GGUFReader` is not used, because it takes seconds over a large vocabulary, trusts the counts in the
file, and needs the whole file.
"""

import math
import mmap
import re
import struct
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Any

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValue, GGUFValueType

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.files.inputs import DOWNLOAD_AGAIN, MIB, open_input, read_start
from eagle3_convert.files.text import lossy_text

MAGIC = b"GGUF"
MAX_HEADER_BYTES = 256 * MIB
MAX_ENTRIES = 1 << 16
MAX_ARRAY_LENGTH = 1 << 22
MAX_ITEMS = 1 << 23  # the total length of all arrays


class NewerType(IntEnum):
    """The tensor types that the pinned llama.cpp has and the gguf package lacks."""

    Q2_0 = 42
    F8_E4M3 = 43


# This gives the weights and the bytes in a block of each type.
BLOCK_SIZES: dict[int, tuple[int, int]] = {NewerType.Q2_0: (64, 18), NewerType.F8_E4M3: (1, 1)}
BLOCK_SIZES.update(GGML_QUANT_SIZES.items())
TYPE_NAMES = {int(kind): kind.name for kind in (*NewerType, *GGMLQuantizationType)}

_SPLIT_NAME = re.compile(r"(.+)-(\d{5})-of-(\d{5})\.gguf")
_STRUCT_CODES = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}

Metadata = dict[str, GGUFValue]


class IncompleteHeaderError(Eagle3Error):
    """The data ends inside the header."""


@dataclass(frozen=True)
class GgufTensor:
    """The shape, type and position of one tensor in a GGUF."""

    shape: tuple[int, ...]  # in NumPy's order, rows first
    type: int
    offset: int  # bytes from the start of its file

    @property
    def end(self) -> int:
        """Returns the offset just past the tensor's data."""
        # A type that we do not know counts as empty, and is left for llama.cpp to check.
        block, size = BLOCK_SIZES.get(self.type, (1, 0))
        return self.offset + math.prod(self.shape) // block * size


@dataclass(frozen=True)
class GgufHeader:
    """The metadata and the tensor list of a GGUF."""

    name: str  # how messages refer to the file
    metadata: Metadata  # Strings stay bytes, because tokens need not be valid UTF-8.
    tensors: dict[str, GgufTensor]

    def get(self, key: str, default: Any = None) -> Any:
        entry = self.metadata.get(key)
        return default if entry is None else entry.value

    def text(self, key: str) -> str:
        """Returns a string value, decoded by `lossy_text`. It is empty if the key holds no string."""
        value = self.get(key)
        return lossy_text(value) if isinstance(value, bytes) else ""

    @property
    def architecture(self) -> str:
        return self.text("general.architecture")

    def count(self, key: str, default: int | None = None) -> int:
        """Returns a whole number whose key has the architecture as its prefix, such as `block_count`."""
        key = f"{self.architecture}.{key}"
        value = self.get(key, default)
        if type(value) is not int or value < 0:
            raise Eagle3Error(f"{self.name} has no valid {key}. Convert or download it again.")
        return value


class _Cursor:
    """A position in a header's bytes, from which little-endian values are read within the limits above."""

    def __init__(self, data: bytes | mmap.mmap) -> None:
        self._data = data
        self.offset = 0
        self._items_left = MAX_ITEMS

    def take(self, size: int) -> bytes:
        start, self.offset = self.offset, self.offset + size
        if self.offset > MAX_HEADER_BYTES:
            raise ValueError(f"its header is over the limit of {MAX_HEADER_BYTES // MIB} MiB")
        if self.offset > len(self._data):
            raise EOFError
        return self._data[start : self.offset]

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        return struct.unpack(f"<{count}{code}", self.take(count * struct.calcsize(code)))

    def integer(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def count(self, size: int, limit: int) -> int:
        if (count := self.integer(size)) > limit:
            raise ValueError(f"it claims {count} entries where the limit is {limit}")
        return count

    def string(self) -> bytes:
        return self.take(self.integer(8))

    def values(self, kind: GGUFValueType, count: int) -> list[Any]:
        if kind == GGUFValueType.ARRAY:
            raise ValueError("it nests arrays")
        if kind == GGUFValueType.STRING:
            return [self.string() for _ in range(count)]
        return list(self.numbers(_STRUCT_CODES[kind], count))

    def value(self) -> GGUFValue:
        kind = GGUFValueType(self.integer(4))
        if kind != GGUFValueType.ARRAY:
            return GGUFValue(self.values(kind, 1)[0], kind)
        item_kind = GGUFValueType(self.integer(4))
        count = self.count(8, min(MAX_ARRAY_LENGTH, self._items_left))
        self._items_left -= count
        return GGUFValue(self.values(item_kind, count), kind, item_kind)


def _parse(cursor: _Cursor, name: str) -> GgufHeader:
    if cursor.take(4) != MAGIC:
        raise ValueError("it does not start with GGUF")
    if (version := cursor.integer(4)) not in (2, 3):
        raise ValueError(f"its format version is {version}, and only 2 and 3 are known")
    tensor_count, key_count = cursor.count(8, MAX_ENTRIES), cursor.count(8, MAX_ENTRIES)
    metadata = {cursor.string().decode(): cursor.value() for _ in range(key_count)}
    entries = [
        (cursor.string(), cursor.numbers("Q", cursor.count(4, 4)), cursor.integer(4), cursor.integer(8))
        for _ in range(tensor_count)
    ]
    alignment = metadata["general.alignment"].value if "general.alignment" in metadata else 32
    if type(alignment) is not int or alignment < 1:
        raise ValueError("its alignment is not a positive number")
    start = cursor.offset + -cursor.offset % alignment
    tensors = {key.decode(): GgufTensor(size[::-1], kind, start + at) for key, size, kind, at in entries}
    return GgufHeader(name, metadata, tensors)


def parse_header(data: bytes | mmap.mmap, name: str) -> GgufHeader:
    """Parses the header at the start of `data`, and raises `IncompleteHeaderError` if it needs more data."""
    try:
        return _parse(_Cursor(data), name)
    except EOFError:
        raise IncompleteHeaderError(f"{name} is cut short inside its header. {DOWNLOAD_AGAIN}") from None
    except ValueError as error:
        raise Eagle3Error(f"{name} is not a readable GGUF: {error}. {DOWNLOAD_AGAIN}") from error


def read_part(path: Path) -> GgufHeader:
    """Returns the header of one file, which may be a part of a split GGUF, after checking its length."""
    if not read_start(path).startswith(MAGIC):
        raise Eagle3Error(
            f"{path} is not a GGUF file. Pass a GGUF, the folder of a checkpoint, or a Hugging Face id; "
            "if it should be a GGUF, download it again."
        )
    with open_input(path) as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        header, size = parse_header(data, str(path)), len(data)
    needed = max((tensor.end for tensor in header.tensors.values()), default=0)
    if size < needed:
        raise Eagle3Error(f"{path} is cut short: it has {size} of {needed} bytes. {DOWNLOAD_AGAIN}")
    return header


def split_names(name: str) -> list[str]:
    """Returns the names of all parts of a split GGUF, given any of them. Any other name is returned alone."""
    if not (match := _SPLIT_NAME.fullmatch(name)) or not int(match[3]):
        return [name]
    return [f"{match[1]}-{part:05}-of-{match[3]}.gguf" for part in range(1, int(match[3]) + 1)]


def split_stem(name: str) -> str:
    """Returns a GGUF's name without `.gguf` and, if it is split, without the number of its part."""
    return match[1] if (match := _SPLIT_NAME.fullmatch(name)) else name.removesuffix(".gguf")


def read_header(path: Path) -> GgufHeader:
    """Returns the header of a complete GGUF. For a split GGUF it lists the tensors of all the parts."""
    header = read_part(path)
    if header.get("split.count", 0) not in (0, 1):
        first, *others = split_names(path.name)
        if first != path.name or not others:
            raise Eagle3Error(
                f"{path} is part of a split GGUF. Pass the first part, named NAME-00001-of-0000N.gguf."
            )
        for part in map(path.with_name, others):
            if not part.exists():
                raise Eagle3Error(f"{part}, a part of this split GGUF, is missing. Download every part.")
            header.tensors.update(read_part(part).tensors)
    return header
