"""The download cache, which keeps the GGUFs that were converted or unpacked on the way to running them."""

import hashlib
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from eagle3_convert.eagle3.packing import Pack
from eagle3_convert.errors import Eagle3Error
from eagle3_convert.files.outputs import CannotReplaceError
from eagle3_convert.readers.gguf_rows import GgufRows
from eagle3_convert.readers.sources import Checkpoint, Source, locate, require_checkpoint
from eagle3_gguf.models.general import GeneralDrafter
from eagle3_gguf.models.known import KnownTarget, pack_of
from eagle3_gguf.models.writing import (
    convert_and_quantise,
    default_file_name,
    quantisation_of,
    write_converted,
)

# Raise one of these when what is written changes: for all models, for drafters, or for unpacked drafters.
_CACHE_VERSION, _DRAFTER_CACHE_VERSION, _UNPACKED_CACHE_VERSION = 1, 2, 2


def cache_folder() -> Path:
    if chosen := os.environ.get("EAGLE3_GGUF_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "eagle3-gguf")


def cached_model(checkpoint: Checkpoint, check_first: Callable[[], None]) -> Path:
    """Returns the GGUF of a full model. If it has to be converted, `check_first` runs before any download."""

    def write(output: Path) -> None:
        check_first()
        write_converted(checkpoint, None, output, quantisation_of(checkpoint))

    return _cached_conversion(checkpoint, "", write)


def cached_drafter(checkpoint: Checkpoint, target: Source) -> Path:
    """Returns the GGUF of a drafter, as it is converted for `target`."""
    return _cached_conversion(
        checkpoint,
        f"{_DRAFTER_CACHE_VERSION} {target.fingerprint()}",
        lambda output: write_converted(checkpoint, target, output, quantisation_of(checkpoint)),
    )


def cached_bundled_drafter(known: KnownTarget, target_file: Path) -> Path | None:
    """Returns the GGUF of a bundled drafter, or None if the target is another model of the same shape."""
    target, pack_file = GgufRows(target_file), pack_of(known.target)
    if not (pack := Pack(pack_file)).is_for(target):
        return None
    digest = hashlib.sha256(pack_file.read_bytes()).hexdigest()
    identity = f"{_UNPACKED_CACHE_VERSION} {digest} {locate(target_file).fingerprint()}"
    return _cached_file(f"{known.name}-eagle3-{_digest(identity)}.gguf", partial(pack.unpack, target))


def cached_general_drafter(general: GeneralDrafter, announce: Callable[[Checkpoint], None]) -> Path:
    """Returns the GGUF of a general drafter. Once it is cached, the hub is never asked about it again."""

    def write(output: Path) -> None:
        announce(checkpoint := require_checkpoint(locate(general.repository)))
        convert_and_quantise(checkpoint, output, general.quantisation, general.imatrix)

    return _cached_file(f"{general.name}-{_digest(general.repository)}-{general.quantisation}.gguf", write)


def _cached_conversion(checkpoint: Checkpoint, depends_on: str, write: Callable[[Path], None]) -> Path:
    try:
        digest = _digest(f"{checkpoint.fingerprint()}\n{depends_on}")
    except OSError as error:
        raise Eagle3Error(f"Cannot read {checkpoint.argument}: {error}. Check its permissions.") from error
    return _cached_file(default_file_name(checkpoint, f"{digest}-{quantisation_of(checkpoint)}"), write)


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
        if not path.is_file():  # If it is a file, another process has made the same one and is running it.
            raise
    return path
