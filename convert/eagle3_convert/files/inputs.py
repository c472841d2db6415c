"""Reads the files that users save and download, within stated limits."""

import glob
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.files.text import decode_text

MIB = 1 << 20
MAX_TEXT_BYTES = 16 * MIB
MAX_JSON_DEPTH = 32
DOWNLOAD_AGAIN = "Delete it and download it again."

_LFS_POINTER = b"version https://git-lfs"


def describe_size(count: float) -> str:
    """Formats a number of bytes as kB, MB or GB."""
    if count >= 1e9:
        return f"{count / 1e9:.1f} GB"
    return f"{count / 1e6:.0f} MB" if count >= 1e6 else f"{count / 1e3:.0f} kB"


def paths_matching(folder: Path, pattern: str) -> list[Path]:
    """Returns the sorted matches of a glob pattern. A folder that is missing or unreadable has none."""
    try:
        return [folder / name for name in sorted(glob.glob(pattern, root_dir=folder, recursive=True))]
    except ValueError:  # The folder's name came from a file, and holds a NUL.
        return []


@contextmanager
def open_input(path: Path) -> Iterator[BinaryIO]:
    """Opens a file as binary, and turns any failure to open or read it into an `Eagle3Error`."""
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise Eagle3Error(
            f"Cannot read {path}: {error.strerror or error}. Check the path and its permissions."
        ) from error


def refuse_lfs_pointer(start: bytes, name: object) -> None:
    """Refuses a file whose first bytes, `start`, show that it is a Git LFS pointer."""
    if start.startswith(_LFS_POINTER):
        raise Eagle3Error(
            f"{name} is a Git LFS pointer, not the real file. Run `git lfs pull` in its repository."
        )


def read_start(path: Path) -> bytes:
    """Returns enough of a binary file's first bytes to tell its format, and refuses a Git LFS pointer."""
    with open_input(path) as file:
        start = file.read(64)
    refuse_lfs_pointer(start, path)
    return start


def read_stream(stream: BinaryIO, name: object, limit: int = MAX_TEXT_BYTES) -> str:
    """Returns the stream's text, as `decode_text` decodes it, with CRLF turned into LF.

    `limit` is in bytes.
    """
    data = stream.read(limit + 1)
    if len(data) > limit:
        raise Eagle3Error(f"{name} is over the limit of {limit // MIB} MiB. Check that it is the right file.")
    return decode_text(data, name).replace("\r\n", "\n")


def read_text(path: Path, limit: int = MAX_TEXT_BYTES) -> str:
    with open_input(path) as file:
        return read_stream(file, path, limit)


def parse_json(text: str, name: object) -> Any:
    """Parses any JSON value that nests at most `MAX_JSON_DEPTH` levels. `name` is for the messages."""
    too_deep = Eagle3Error(f"{name} nests over {MAX_JSON_DEPTH} levels. Check that it is the right file.")
    try:
        value = json.loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise Eagle3Error(f"{name} is not valid JSON ({error}). Correct it.") from error
    level: list[Any] = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_JSON_DEPTH):
        members = (member for item in level for member in (item.values() if isinstance(item, dict) else item))
        level = [member for member in members if isinstance(member, dict | list)]
    if level:
        raise too_deep
    return value


def parse_json_object(text: str, name: object) -> dict[str, Any]:
    value = parse_json(text, name)
    if not isinstance(value, dict):
        raise Eagle3Error(f"{name} must hold a JSON object. Check that it is the right file.")
    return value


def read_json_object(path: Path, limit: int = MAX_TEXT_BYTES) -> dict[str, Any]:
    text = read_text(path, limit)
    refuse_lfs_pointer(text[:64].encode(), path)
    return parse_json_object(text, path)
