"""The drafters that `train` found to be faster than the default, each filed under its target's weights."""

import hashlib
import logging
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.files.outputs import atomic_output
from eagle3_convert.readers.gguf_header import split_names
from eagle3_convert.readers.gguf_rows import GgufRows
from eagle3_gguf.models.cache import cache_folder

_IDENTITY = re.compile(rb"[0-9a-f]{32}")

logger = logging.getLogger(__name__)


def trained_drafter(target_file: Path) -> Path | None:
    """Returns the drafter that the user trained for a target, if there is one."""
    with suppress(OSError):  # A cache folder that cannot be read holds nothing for us.
        if any(_folder().glob("*.gguf")) and (path := _place_for(target_file)).is_file():
            return path
    return None


def keep_trained_drafter(target_file: Path, drafter: Path) -> Path:
    """Makes a copy of `drafter` the target's default, in place of any earlier one, and returns the copy."""
    try:
        _folder().mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Eagle3Error(
            f"Cannot make {_folder()}: {error.strerror}. "
            "Set EAGLE3_GGUF_CACHE to a folder that you can write to."
        ) from error
    with atomic_output(path := _place_for(target_file), drafter.stat().st_size) as partial:
        shutil.copyfile(drafter, partial)
    return path


def _folder() -> Path:
    return cache_folder() / "trained"


def _place_for(target_file: Path) -> Path:
    return _folder() / f"{_identity(target_file)}.gguf"


def _identity(target_file: Path) -> str:
    """Returns the hash of a target's weights. It reads from every tensor, so it is saved for the next run."""
    states = [os.stat(target_file.with_name(name)) for name in split_names(target_file.name)]
    # Except on Windows, any write changes a file's ctime, even if its mtime is then put back.
    stamps = [(each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in states]
    digest = hashlib.sha256(ascii((os.path.realpath(target_file), stamps)).encode()).hexdigest()[:32]
    saved = _folder() / "targets" / digest
    with suppress(OSError):
        if _IDENTITY.fullmatch(known := saved.read_bytes()):
            return known.decode()
    identity = GgufRows(target_file).identity()
    try:
        saved.parent.mkdir(exist_ok=True)
        with atomic_output(saved) as partial:
            partial.write_bytes(identity.encode())
    except (Eagle3Error, OSError) as error:
        logger.debug("The hash of %s is not saved: %s", target_file, error)
    return identity
