"""Writes a file completely or not at all, and sweeps up the parts that a killed process left."""

import errno
import hashlib
import os
import platform
import re
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.files.inputs import MIB, paths_matching

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
MAKE_ROOM = "Free some space, or write elsewhere with -o (for cached models, set EAGLE3_GGUF_CACHE)."

_PARTIAL_FILES = ".eagle3-*.partial"
_WRITER = re.compile(r"\.eagle3-(?P<machine>[0-9a-f]{8})-(?P<pid>[0-9]{1,9})-[0-9a-f]+\.partial")
_ABANDONED_SECONDS = 24 * 60 * 60


class CannotReplaceError(Eagle3Error):
    """The new file was written, but an existing file of the same name could not be replaced."""


@contextmanager
def scratch_file(beside: Path) -> Iterator[Path]:
    """Yields a temporary path in the same folder as `beside`, and removes that file afterwards."""
    path = beside.with_name(f".eagle3-{_machine()}-{os.getpid()}-{secrets.token_hex(4)}.partial")
    try:
        yield path
    finally:
        with suppress(OSError):
            path.unlink()


def remove_partial_files(folder: Path) -> None:
    """Removes the temporary files that a killed process left.

    No other process may be writing to the folder.
    """
    for path in paths_matching(folder, _PARTIAL_FILES):
        with suppress(OSError):
            path.unlink()


def sweep_partial_files(folder: Path) -> None:
    """Removes the temporary files that a killed process left, and keeps those that are being written.

    A file goes if its writer ran on this machine and has ended, or if it has not been written to for a day.
    """
    for path in paths_matching(folder, _PARTIAL_FILES):
        with suppress(OSError):
            if _writer_has_ended(path.name) or time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                path.unlink()


def _writer_has_ended(name: str) -> bool:
    import psutil  # It is needed only when there is something to sweep.

    writer = _WRITER.fullmatch(name)
    return (
        writer is not None and writer["machine"] == _machine() and not psutil.pid_exists(int(writer["pid"]))
    )


def _machine() -> str:
    """Returns a hash of the host and the container, within which a process id means one process."""
    namespace = ""
    with suppress(OSError):
        namespace = os.readlink("/proc/self/ns/pid")
    return hashlib.sha256(os.fsencode(f"{platform.node()} {namespace}")).hexdigest()[:8]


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
        sweep_partial_files(path.parent)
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
