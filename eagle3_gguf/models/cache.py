"""From model arguments to GGUF files: downloaded and converted, into the cache or where `convert` is told."""

import hashlib
import logging
import os
from collections.abc import Callable
from pathlib import Path

from eagle3_convert import convert_drafter, convert_target
from eagle3_convert.drafters.overrides import NO_OVERRIDES, Overrides
from eagle3_convert.errors import Eagle3Error
from eagle3_convert.files.outputs import CannotReplaceError, atomic_output, scratch_file
from eagle3_convert.readers.sources import Checkpoint, Source
from eagle3_convert.writers.writer import DEFAULT_OUTPUT_TYPE, OUTPUT_TYPES

# Raise one when what is written changes: for all models, for drafters, or for unpacked ones alone.
_CACHE_VERSION, _DRAFTER_CACHE_VERSION, _UNPACKED_CACHE_VERSION = 1, 2, 2

logger = logging.getLogger(__name__)


def cache_folder() -> Path:
    if chosen := os.environ.get("EAGLE3_GGUF_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "eagle3-gguf")


def _quantisation(checkpoint: Checkpoint) -> str:
    return checkpoint.quantisation or DEFAULT_OUTPUT_TYPE.upper()


def default_file_name(checkpoint: Checkpoint, detail: str | None = None) -> str:
    return f"{checkpoint.name[:60]}-{detail or _quantisation(checkpoint)}.gguf"


def _cached(checkpoint: Checkpoint, depends_on: str, write: Callable[[Path], None]) -> Path:
    try:
        digest = _digest(f"{checkpoint.fingerprint()}\n{depends_on}")
    except OSError as error:
        raise Eagle3Error(f"Cannot read {checkpoint.argument}: {error}. Check its permissions.") from error
    return _cached_file(default_file_name(checkpoint, f"{digest}-{_quantisation(checkpoint)}"), write)


def _digest(identity: str) -> str:
    return hashlib.sha256(os.fsencode(f"{_CACHE_VERSION}\n{identity}")).hexdigest()[:12]


def _cached_file(name: str, write: Callable[[Path], None]) -> Path:
    path = cache_folder() / name
    try:
        if path.exists():
            return path
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Eagle3Error(
            f"Cannot cache {name} in {path.parent}: {error}. "
            "Set EAGLE3_GGUF_CACHE to a folder that you can write to."
        ) from error
    try:
        write(path)
    except CannotReplaceError:
        if not path.is_file():  # if it is, another process has made the same file and is running it
            raise
    return path


def _write(
    checkpoint: Checkpoint,
    target: Source | None,
    output: Path,
    quantisation: str,
    overrides: Overrides = NO_OVERRIDES,
) -> None:
    if target is not None:
        convert_drafter(checkpoint, target, output, quantisation, overrides)
    elif quantisation.lower() in OUTPUT_TYPES:
        convert_target(checkpoint, output, quantisation)
    else:
        _convert_and_quantise(checkpoint, output, quantisation)


def _convert_and_quantise(checkpoint: Checkpoint, output: Path, quantisation: str) -> None:
    from eagle3_gguf.models.quantize import (
        QUANTISATIONS,
        quantize,  # only this route needs llama.cpp
    )

    if quantisation not in QUANTISATIONS:
        known = ", ".join(dict.fromkeys([*(name.upper() for name in OUTPUT_TYPES), *QUANTISATIONS]))
        raise Eagle3Error(f"Cannot convert to {quantisation}. Choose one of: {known}.")
    with atomic_output(output) as partial, scratch_file(partial) as halves:
        convert_target(checkpoint, halves, "f16")
        logger.info("Quantising %s to %s", checkpoint.name, quantisation)
        quantize(halves, partial, quantisation)
