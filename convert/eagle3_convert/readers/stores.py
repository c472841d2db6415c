"""Finds the GGUFs from Hugging Face that its client, llama.cpp or LM Studio has put on this machine.

Their stores are only ever read.
"""

import hashlib
import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.files.inputs import MIB, describe_size, paths_matching, read_json_object, read_text
from eagle3_convert.files.records import Records, stamp
from eagle3_convert.readers.gguf_header import split_names
from eagle3_convert.readers.snapshots import files_in, hub_cache, repositories_in, snapshots_of

HUGGING_FACE, LLAMA_CPP, LM_STUDIO = "Hugging Face", "llama.cpp", "LM Studio"

_SHA256 = re.compile("[0-9a-f]{64}")
_HASHES = Records("hashes", "stamp", "sha256")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class StoredGguf:
    """A GGUF on this machine, and its place on the hub."""

    store: str
    repository: str  # This is empty if the store does not say.
    file: str  # the name of its first part in the repository
    path: Path
    commit: str = ""  # This is empty if the store does not say.

    @property
    def parts(self) -> list[Path]:
        return [self.path.with_name(name) for name in split_names(self.path.name)]

    @property
    def is_complete(self) -> bool:
        return self.parts[0] == self.path and all(map(os.path.isfile, self.parts))


def stored_ggufs(repo_id: str | None = None, revision: str | None = None) -> list[StoredGguf]:
    """Returns the complete GGUFs of one repository, or of all. In each store the latest comes first."""
    found = list(_in_snapshots(HUGGING_FACE, hub_cache(), repo_id, revision))
    if os.path.realpath(_llama_cpp_cache()) != os.path.realpath(hub_cache()):
        found += _in_snapshots(LLAMA_CPP, _llama_cpp_cache(), repo_id, revision)
    if revision is None:  # These two do not keep a file's commit.
        found += [each for each in _in_flat_cache() if _is_wanted(each.repository, repo_id)]
        found += _in_lm_studio(repo_id)
    return [each for each in found if each.is_complete]


def copies_of(repo_id: str, file: str, revision: str | None) -> list[StoredGguf]:
    """Returns the complete copies of one GGUF."""
    found = [each for each in stored_ggufs(repo_id, revision) if each.file == file]
    flat = _flat_copy(repo_id, file)  # Not every such file has a manifest.
    return [*found, flat] if revision is None and flat.is_complete and flat not in found else found


def _is_wanted(found: str, wanted: str | None) -> bool:
    return wanted is None or found.lower() == wanted.lower()


def _in_snapshots(store: str, cache: Path, wanted: str | None, revision: str | None) -> Iterator[StoredGguf]:
    for repo_id in repositories_in(cache):
        for snapshot in snapshots_of(repo_id, revision, cache) if _is_wanted(repo_id, wanted) else ():
            for file in files_in(snapshot, "*.gguf"):
                yield StoredGguf(store, repo_id, file, snapshot / file, snapshot.name)


def _home() -> Path:
    return Path(os.path.expanduser("~"))


def _llama_cpp_cache() -> Path:
    """Returns llama.cpp's own folder. Its current releases download to it only if LLAMA_CACHE is set."""
    if chosen := os.environ.get("LLAMA_CACHE"):
        return Path(chosen)
    caches = {"win32": os.environ.get("LOCALAPPDATA"), "darwin": _home() / "Library" / "Caches"}
    return Path(caches.get(sys.platform, os.environ.get("XDG_CACHE_HOME")) or _home() / ".cache", "llama.cpp")


def _flat_copy(repo_id: str, file: str) -> StoredGguf:
    return StoredGguf(LLAMA_CPP, repo_id, file, _llama_cpp_cache() / f"{repo_id}/{file}".replace("/", "_"))


def _in_flat_cache() -> list[StoredGguf]:
    """Returns what older releases of llama.cpp downloaded, as org_name_file.gguf.

    Such a name cannot be taken apart, so the repository is known only from a manifest=org=name=tag.json.
    """
    found = {}
    for manifest in paths_matching(_llama_cpp_cache(), "manifest=*=*=*.json"):
        with suppress(Eagle3Error):
            entry = read_json_object(manifest).get("ggufFile")
            if isinstance(entry, dict) and isinstance(file := entry.get("rfilename"), str):
                copy = _flat_copy("/".join(manifest.name.split("=")[1:3]), file)
                found[copy.path] = copy
    paths = paths_matching(_llama_cpp_cache(), "*.gguf")
    return [found.get(path) or StoredGguf(LLAMA_CPP, "", path.name, path) for path in paths]


def _lm_studio_folders() -> list[Path]:
    if chosen := os.environ.get("EAGLE3_GGUF_LM_STUDIO"):
        return [Path(os.path.expanduser(chosen))]
    homes = [_home() / ".lmstudio", _home() / ".cache" / "lm-studio"]
    with suppress(Eagle3Error):
        if moved := read_text(_home() / ".lmstudio-home-pointer").strip():
            homes.insert(0, Path(moved))
    folders = []
    for home in homes:
        with suppress(Eagle3Error):
            setting = read_json_object(home / "settings.json").get("downloadsFolder")
            folders += [Path(setting)] if isinstance(setting, str) and os.path.isabs(setting) else []
        folders.append(home / "models")
    return list({os.path.realpath(folder): folder for folder in folders if os.path.isdir(folder)}.values())


def _in_lm_studio(wanted: str | None) -> Iterator[StoredGguf]:
    """Yields the GGUFs that LM Studio keeps as org/name/file.gguf."""
    for models in _lm_studio_folders():
        for folder in paths_matching(models, "*/*"):
            if _is_wanted(repo_id := folder.relative_to(models).as_posix(), wanted):
                for file in files_in(folder, "*.gguf"):
                    yield StoredGguf(LM_STUDIO, repo_id, file, folder / file)


def matches(path: Path, size: int | None, etag: str | None) -> bool:
    """Tells whether a file has the size and the ETag that the hub gives. A large file's ETag is its hash."""
    try:
        if size not in (None, path.stat().st_size):
            return False
        blob = os.path.basename(os.readlink(path) if path.is_symlink() else path).removeprefix("sha256-")
        # A blob is named by its hash, so it need not be read.
        if etag and len(blob) == len(etag) and re.fullmatch("[0-9a-f]+", blob):
            return blob == etag
        return not _SHA256.fullmatch(etag or "") or _sha256(path) == etag
    except OSError:
        return False


def _sha256(path: Path) -> str:
    """Returns a file's hash. It is recorded, so that the file is read only once."""
    key, status = os.path.realpath(path), path.stat()
    if (known := _HASHES.get(key))["stamp"] == stamp(status):
        return known["sha256"]
    logger.info("Checking %s (%s) against the hub's hash", path, describe_size(status.st_size))
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while piece := file.read(4 * MIB):
            digest.update(piece)
    _HASHES.save(key, stamp=stamp(status), sha256=digest.hexdigest())
    return digest.hexdigest()
