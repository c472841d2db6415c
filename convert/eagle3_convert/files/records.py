"""The cache folder, and the small records in it that say where files came from.

A record is only a hint: one that cannot be read or written is treated as absent.
"""

import hashlib
import json
import logging
import os
from contextlib import suppress
from pathlib import Path

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.files.inputs import paths_matching, read_json_object
from eagle3_convert.files.outputs import atomic_output

logger = logging.getLogger(__name__)


def cache_folder() -> Path:
    if chosen := os.environ.get("EAGLE3_GGUF_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "eagle3-gguf")


def stamp(status: os.stat_result) -> str:
    """Returns text that changes when a file is written to or replaced."""
    return f"{status.st_size} {status.st_mtime_ns}"


class Records:
    """A folder of records. Each is filed under a key, and has the same fields, all of which are text."""

    def __init__(self, name: str, *fields: str) -> None:
        self._name, self._fields = name, fields

    def get(self, key: object) -> dict[str, str]:
        """Returns a record. Its fields are empty if there is none."""
        return self._read(self._path(key))

    def all(self) -> list[dict[str, str]]:
        found = map(self._read, paths_matching(self._folder(), "*.json"))
        return [record for record in found if any(record.values())]

    def save(self, key: object, **record: str) -> None:
        if self.get(key) == record:
            return
        try:
            self._folder().mkdir(parents=True, exist_ok=True)
            with atomic_output(self._path(key)) as partial:
                partial.write_text(json.dumps(record), "ascii")
        except (Eagle3Error, OSError) as error:
            logger.debug("The record of %s is not saved: %s", key, error)

    def drop(self, key: object) -> None:
        with suppress(OSError):
            self._path(key).unlink()

    def _folder(self) -> Path:
        return cache_folder() / "records" / self._name

    def _path(self, key: object) -> Path:
        return self._folder() / f"{hashlib.sha256(os.fsencode(str(key))).hexdigest()[:24]}.json"

    def _read(self, path: Path) -> dict[str, str]:
        with suppress(Eagle3Error):
            stored = read_json_object(path)
            if all(isinstance(stored.get(field), str) for field in self._fields):
                return {field: stored[field] for field in self._fields}
        return dict.fromkeys(self._fields, "")
