"""The drafters that `train` found to be faster than the default, each filed under its target."""

import hashlib
import os
from pathlib import Path

from eagle3_convert.readers.sources import locate
from eagle3_gguf.models.cache import cache_folder


def _place_for(target_file: Path) -> Path:
    digest = hashlib.sha256(os.fsencode(locate(target_file).fingerprint())).hexdigest()[:12]
    return cache_folder() / "trained" / f"{digest}.gguf"


def trained_drafter(target_file: Path) -> Path | None:
    """Returns the drafter that the user trained for a target, if there is one."""
    path = _place_for(target_file)
    return path if os.path.isfile(path) else None
