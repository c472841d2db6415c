"""The download cache, which keeps the GGUFs that were converted or unpacked on the way to running them."""

import hashlib
import logging
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from eagle3_convert.eagle3.packing import Pack
from eagle3_convert.errors import Eagle3Error
from eagle3_convert.files.outputs import CannotReplaceError, sweep_partial_files
from eagle3_convert.files.records import cache_folder as cache_folder
from eagle3_convert.readers.gguf_header import read_part
from eagle3_convert.readers.gguf_rows import GgufRows
from eagle3_convert.readers.sources import Checkpoint, Gguf, Source, locate, require_checkpoint
from eagle3_gguf.models.general import GeneralDrafter
from eagle3_gguf.models.known import KnownTarget, pack_of
from eagle3_gguf.models.origins import DRAFTER, MODEL, Origin, is_as_recorded, record_origin
from eagle3_gguf.models.writing import (
    convert_and_quantise,
    default_file_name,
    quantisation_of,
    write_converted,
)

# Raise one of these when what is written changes: for all models, for drafters, or for unpacked drafters.
_CACHE_VERSION, _DRAFTER_CACHE_VERSION, _UNPACKED_CACHE_VERSION = 1, 2, 2

logger = logging.getLogger(__name__)


def sweep_cache() -> None:
    """Removes the partial files that killed runs left in the cache folder."""
    for name in ("", "trained", "costs"):
        sweep_partial_files(cache_folder() / name)


def cached_model(checkpoint: Checkpoint, check_first: Callable[[], None]) -> Path:
    """Returns the GGUF of a full model. If it has to be converted, `check_first` runs before any download."""

    def write(output: Path) -> None:
        check_first()
        write_converted(checkpoint, None, output, quantisation_of(checkpoint))

    return _cached_file(_conversion_name(checkpoint, ""), Origin.of(checkpoint, MODEL), write)


def is_converted(checkpoint: Checkpoint) -> bool:
    """Tells whether the cache has a full model's GGUF, so that its weights need no download."""
    return os.path.isfile(cache_folder() / _conversion_name(checkpoint, ""))


def cached_drafter(
    checkpoint: Checkpoint, target: Source, announce: Callable[[Checkpoint], None] = lambda _: None
) -> Path:
    """Returns the GGUF of a drafter for `target`. If it has to be converted, `announce` runs first."""

    def write(output: Path) -> None:
        announce(checkpoint)
        write_converted(checkpoint, target, output, quantisation_of(checkpoint))

    target_file = target.local_files()[0] if isinstance(target, Gguf) and not target.repository else None
    return _cached_file(
        _conversion_name(checkpoint, f"{_DRAFTER_CACHE_VERSION} {target.fingerprint()}"),
        Origin.of(checkpoint, DRAFTER, target_file),
        write,
    )


def cached_bundled_drafter(known: KnownTarget, target_file: Path) -> Path | None:
    """Returns the GGUF of a bundled drafter, or None if the target is another model of the same shape."""
    target, pack_file = GgufRows(target_file), pack_of(known.target)
    if not (pack := Pack(pack_file)).is_for(target):
        return None
    digest = hashlib.sha256(pack_file.read_bytes()).hexdigest()
    identity = f"{_UNPACKED_CACHE_VERSION} {digest} {locate(target_file).fingerprint()}"
    origin = Origin(DRAFTER, target=os.path.realpath(target_file))
    return _cached_file(f"{known.name}-eagle3-{_digest(identity)}.gguf", origin, partial(pack.unpack, target))


def cached_general_drafter(general: GeneralDrafter, announce: Callable[[Checkpoint], None]) -> Path:
    """Returns the GGUF of a general drafter. Once it is cached, the hub is never asked about it again."""

    def write(output: Path) -> None:
        announce(checkpoint := require_checkpoint(locate(general.repository)))
        convert_and_quantise(checkpoint, output, general.quantisation, general.imatrix)

    name = f"{general.name}-{_digest(general.repository)}-{general.quantisation}.gguf"
    return _cached_file(name, Origin(DRAFTER, f"{general.repository}:{general.quantisation}"), write)


def _conversion_name(checkpoint: Checkpoint, depends_on: str) -> str:
    try:
        digest = _digest(f"{checkpoint.fingerprint()}\n{depends_on}")
    except OSError as error:
        raise Eagle3Error(f"Cannot read {checkpoint.argument}: {error}. Check its permissions.") from error
    return default_file_name(checkpoint, f"{digest}-{quantisation_of(checkpoint)}")


def _digest(identity: str) -> str:
    return hashlib.sha256(os.fsencode(f"{_CACHE_VERSION}\n{identity}")).hexdigest()[:12]


def is_damaged(path: Path) -> bool:
    """Tells whether a cached GGUF is cut short or has a broken header. An unchanged file is not read."""
    try:
        if not is_as_recorded(path):
            read_part(path)
    except Eagle3Error:
        return True
    return False


def _cached_file(name: str, origin: Origin, write: Callable[[Path], None]) -> Path:
    path = cache_folder() / name
    try:
        if path.exists() and is_damaged(path):
            logger.warning("%s is damaged, so it is made again.", path)
            path.unlink(missing_ok=True)
        if not (is_cached := path.exists()):
            path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Eagle3Error(
            f"Cannot cache {name} in {path.parent}: {error}. "
            "Set EAGLE3_GGUF_CACHE to a folder that you can write to."
        ) from error
    try:
        if not is_cached:
            write(path)
    except CannotReplaceError:
        if not path.is_file():  # If it is a file, another process has made the same one and is running it.
            raise
    record_origin(path, origin)
    return path
