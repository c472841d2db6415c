"""Finds the tensors in a file that `torch.save` wrote, without torch.

Such a file holds a pickle that describes the tensors, and the raw bytes of their storages. Since PyTorch 1.6
these are the members of an uncompressed zip archive. Before that they simply followed one another.
"""

import os
import struct
import zlib
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO
from zipfile import ZIP_STORED, BadZipFile, ZipFile, ZipInfo

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.files.inputs import DOWNLOAD_AGAIN, MIB, open_input
from eagle3_convert.readers.pickles import MAX_INSTRUCTIONS, ForbiddenObjectError, PickleTooLongError
from eagle3_convert.readers.stored import StoredTensor, item_size
from eagle3_convert.readers.torch_pickle import TensorView, read_torch_pickle

MAX_PICKLE_BYTES = 16 * MIB

_ZIP_SIGNATURE = b"PK\x03\x04"
_MEMBER_HEADER = struct.Struct("<4s22xHH")  # the signature, and the sizes of the name and the extra field
_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_LEGACY_LENGTH = struct.Struct("<q")  # the number of values in the storage that follows
_SAVE_AGAIN = "Save the model's state_dict alone, with torch.save or as safetensors."


@dataclass(frozen=True)
class _Contents:
    """The unpickled value of a file, and where each of its storages starts."""

    value: Any
    offsets: dict[str, int]
    big_endian: bool = False


def read_torch_file(path: Path) -> dict[str, StoredTensor]:
    """Returns the tensors of a saved state dict by name. Their values are not read."""
    tensors = read_torch_entries(path)
    if not all(isinstance(each, StoredTensor) for each in tensors.values()):
        raise Eagle3Error(f"{path} is not a plain dictionary of tensors. {_SAVE_AGAIN}")
    return tensors


def read_torch_entries(path: Path) -> dict[str, Any]:
    """Does `read_torch_file` for a dictionary that may also hold plain values, such as numbers."""
    with open_input(path) as file:
        contents = _read_contents(file, path)
    if not isinstance(contents.value, dict):
        raise Eagle3Error(f"{path} is not a plain dictionary of tensors. {_SAVE_AGAIN}")

    def located(view: TensorView) -> StoredTensor:
        offset = contents.offsets[view.storage.key] + view.offset * item_size(view.type)
        return StoredTensor(path, view.type, offset, view.shape, view.strides, contents.big_endian)

    return {
        str(name): located(each) if isinstance(each, TensorView) else each
        for name, each in contents.value.items()
    }


def _read_contents(file: BinaryIO, path: Path) -> _Contents:
    start, size = file.read(32), file.seek(0, os.SEEK_END)
    try:
        if start.startswith(_ZIP_SIGNATURE):
            return _read_archive(file, size, path)
        if _LEGACY_MAGIC in start:
            return _read_legacy(file, size)
        raise ValueError("it does not begin as a PyTorch file does")
    except ForbiddenObjectError as error:
        raise Eagle3Error(
            f"{path} holds more than weights of the usual types ({str(error)[:100]!r}), and other pickled "
            f"objects are never loaded because they can run code. {_SAVE_AGAIN}"
        ) from error
    except PickleTooLongError as error:
        raise Eagle3Error(
            f"The list of tensors in {path} is over the limit of {MAX_PICKLE_BYTES // MIB} MiB or "
            f"{MAX_INSTRUCTIONS} pickle instructions. {_SAVE_AGAIN}"
        ) from error
    except (ValueError, OverflowError, NotImplementedError, BadZipFile, struct.error) as error:
        raise Eagle3Error(f"{path} is cut short or damaged ({str(error)[:100]}). {DOWNLOAD_AGAIN}") from error


def _read_archive(file: BinaryIO, size: int, path: Path) -> _Contents:
    with ZipFile(file) as archive:
        # All members are in one folder, whose name is arbitrary.
        members = {info.filename.partition("/")[2]: info for info in archive.infolist()}

    def locate(name: str) -> tuple[int, int]:
        if name not in members:
            raise ValueError(f"the archive lacks {name!r}")
        if members[name].compress_type != ZIP_STORED:
            raise Eagle3Error(f"{path} has been compressed, which torch.save never does. {_SAVE_AGAIN}")
        return _member_offset(file, members[name], size), members[name].file_size

    def read(name: str) -> bytes:
        offset, length = locate(name)
        if length > MAX_PICKLE_BYTES:
            raise PickleTooLongError
        file.seek(offset)
        data = file.read(length)
        if members[name].CRC not in (0, zlib.crc32(data)):  # torch can be told to leave the checksums out.
            raise ValueError(f"the checksum of {name} is wrong")
        return data

    value, storages = read_torch_pickle(BytesIO(read("data.pkl")))
    offsets = {}
    for key, storage in storages.items():
        offsets[key], length = locate(f"data/{key}")
        if length != storage.bytes:
            raise ValueError("a storage has the wrong size")
    return _Contents(value, offsets, "byteorder" in members and read("byteorder") == b"big")


def _member_offset(file: BinaryIO, member: ZipInfo, size: int) -> int:
    """Returns where an uncompressed member's bytes start in an archive of `size` bytes."""
    if 0 <= member.header_offset < size:
        file.seek(member.header_offset)
        signature, name_size, extra_size = _MEMBER_HEADER.unpack(file.read(_MEMBER_HEADER.size))
        offset: int = member.header_offset + _MEMBER_HEADER.size + name_size + extra_size
        if signature == _ZIP_SIGNATURE and offset + member.file_size <= size:
            return offset
    raise ValueError("a member is not where the archive's directory says")


def _read_legacy(file: BinaryIO, size: int) -> _Contents:
    file.seek(0)
    pickles = BytesIO(file.read(MAX_PICKLE_BYTES))
    for _ in ("magic number", "format version", "facts about the system"):
        read_torch_pickle(pickles)
    (value, storages), (keys, _) = read_torch_pickle(pickles), read_torch_pickle(pickles)
    if not isinstance(keys, list) or not all(isinstance(key, str) for key in keys) or {*keys} != {*storages}:
        raise ValueError("the list of storages is wrong")
    offsets, position = {}, pickles.tell()
    for key in keys:
        file.seek(position)
        offsets[key] = position + _LEGACY_LENGTH.size
        position = offsets[key] + storages[key].bytes
        if position > size or _LEGACY_LENGTH.unpack(file.read(_LEGACY_LENGTH.size)) != (
            storages[key].length,
        ):
            raise ValueError("a storage has the wrong size")
    return _Contents(value, offsets)
