"""Writes a file completely or not at all."""

import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.files.inputs import MIB

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
MAKE_ROOM = "Free some space, or write elsewhere with -o (for cached models, set EAGLE3_GGUF_CACHE)."


class CannotReplaceError(Eagle3Error):
    """The new file was written, but an existing file of the same name could not be replaced."""


@contextmanager
def scratch_file(beside: Path) -> Iterator[Path]:
    """Yields a temporary path in the same folder as `beside`, and removes that file afterwards."""
    path = beside.with_name(f".eagle3-{secrets.token_hex(6)}.partial")
    try:
        yield path
    finally:
        with suppress(OSError):
            path.unlink()


def remove_partial_files(folder: Path) -> None:
    """Removes the temporary files that a killed process left.

    No other process may be writing to the folder.
    """
    for path in folder.glob(".eagle3-*.partial"):
        with suppress(OSError):
            path.unlink()


@contextmanager
def atomic_output(path: Path, size: int = 0) -> Iterator[Path]:
    """Yields a temporary path, which replaces `path` if the block succeeds.

    `size` is the number of bytes that must be free on the disk.
    """
    try:
        path = Path(os.path.realpath(path))
        if path.exists() and not path.is_file():
            raise Eagle3Error(f"Cannot write {path}: it is not a regular file. Name a file with -o.")
        if not path.parent.is_dir():
            raise Eagle3Error(f"Cannot write {path}: its folder does not exist. Create the folder first.")
        if (free := shutil.disk_usage(path.parent).free) < size:
            raise Eagle3Error(
                f"The disk is full: {path} needs {size / MIB:.1f} MiB and {free / MIB:.1f} MiB is free. "
                + MAKE_ROOM
            )
        with scratch_file(path) as partial:
            yield partial
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            _replace(partial, path)
    except OSError as error:
        raise _write_error(path, error) from error


def _replace(partial: Path, path: Path) -> None:
    try:
        partial.replace(path)
    except PermissionError as error:  # Windows raises this for any file that is open or mapped.
        raise CannotReplaceError(
            f"Cannot replace {path}: {error.strerror}. Close any program that uses it, or write elsewhere."
        ) from error


def _write_error(destination: Path, error: OSError) -> Eagle3Error:
    if error.errno in DISK_FULL:
        return Eagle3Error(f"The disk is full: cannot write {destination} ({error.strerror}). {MAKE_ROOM}")
    return Eagle3Error(
        f"Cannot write {destination}: {error.strerror or error}. Choose a place that you can write to."
    )
