"""Finds every GGUF in our cache and in other programs' stores, and our checkpoints. It opens no model."""

import logging
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.readers import ollama
from eagle3_convert.readers.downloads import Download, our_downloads
from eagle3_convert.readers.hub_names import HubName, parse_hub_name
from eagle3_convert.readers.snapshots import CHECKPOINT_WEIGHTS, files_in, repository_folder, snapshots_of
from eagle3_convert.readers.sources import may_be_a_model
from eagle3_convert.readers.stores import HUGGING_FACE, StoredGguf, stored_ggufs
from eagle3_gguf.models.origins import Origin, cached_ggufs

OURS = "eagle3-gguf"
CHECKPOINT = "checkpoint"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class StoredModel:
    """A GGUF with all its parts, or the downloaded files of a checkpoint."""

    name: str  # what -m and rm take
    owner: str  # OURS if rm may remove it, and otherwise the store that it is in
    path: Path  # the GGUF's first part, or the checkpoint's folder in the Hugging Face cache
    files: tuple[Path, ...]  # Several of them may be links to one blob.
    hub_name: HubName | None = None
    commits: tuple[str, ...] = ()
    kind: str = ""  # This is empty if only the header can tell.
    origin: Origin | None = None  # This is set for the GGUFs in our cache folder.

    @property
    def size(self) -> int:
        return size_of(self.files)


def size_of(files: Iterable[Path]) -> int:
    """Returns the bytes that files take, counting each blob once."""
    return sum(map(os.path.getsize, filter(os.path.isfile, set(map(os.path.realpath, files)))))


def stored_models() -> list[StoredModel]:
    """Returns what is on this machine, ours first. It needs no network."""
    downloads = our_downloads()
    converted = [_converted(path, origin) for path, origin in cached_ggufs().items()]
    repositories = {each.hub_name.id for each in converted if each.hub_name}
    repositories |= {each.repository for each in downloads.values()}
    found = [
        *_with_older_commits_named(converted),
        *_with_older_commits_named(_downloaded(downloads)),
        *(each for repo_id in repositories for each in _checkpoints(repo_id, downloads)),
        *_in_ollama(),
    ]
    return sorted(found, key=lambda each: (each.owner != OURS, each.owner, each.name.lower()))


def _converted(path: Path, origin: Origin) -> StoredModel:
    name = origin.source or (path.name if origin.kind else os.path.abspath(path))
    commits = (origin.commit,) if origin.commit else ()
    return StoredModel(name, OURS, path, (path,), origin.hub_name, commits, origin.kind, origin)


def _downloaded(downloads: dict[Path, Download]) -> Iterator[StoredModel]:
    """Yields each GGUF from the hub once, however many commits link to it."""
    groups: dict[tuple[str, ...], list[StoredGguf]] = {}
    for each in stored_ggufs():
        if may_be_a_model(each.file):
            key = (each.store, each.repository, each.file, *map(os.path.realpath, each.parts))
            groups.setdefault(key, []).append(each)
    for copies in groups.values():
        first, files = copies[0], tuple(part for copy in copies for part in copy.parts)
        revision = downloads[first.path].revision if first.path in downloads else None
        hub_name = parse_hub_name(str(HubName(first.repository, first.file, revision)))
        is_ours = all(file in downloads and downloads[file].is_ours_alone for file in files)
        name, owner = str(hub_name or first.path), OURS if is_ours else first.store
        commits = tuple(copy.commit for copy in copies if copy.commit)
        yield StoredModel(name, owner, first.path, files, hub_name, commits)


def _with_older_commits_named(latest_first: Iterable[StoredModel]) -> Iterator[StoredModel]:
    """Adds the commit to the name of each model that a later commit has replaced."""
    latest: dict[str, tuple[str, ...]] = {}
    for each in latest_first:
        if (
            each.hub_name
            and each.commits
            and each.commits[0] not in latest.setdefault(each.name, each.commits)
        ):
            yield replace(each, name=str(replace(each.hub_name, revision=each.commits[0][:7])))
        else:
            yield each


def _checkpoints(repo_id: str, downloads: dict[Path, Download]) -> Iterator[StoredModel]:
    """Yields the files of a repository's checkpoint that are ours, and those that are shared."""
    files = {
        snapshot / name: snapshot.name
        for snapshot in snapshots_of(repo_id)
        for name in files_in(snapshot)
        if not name.endswith(".gguf")
    }
    ours = [path for path in files if path in downloads and downloads[path].is_ours_alone]
    shared = [path for path in files if path not in ours]
    has_shared_weights = any(path.name.endswith(CHECKPOINT_WEIGHTS) for path in shared)
    for owner, paths in ((OURS, ours), (HUGGING_FACE, shared if has_shared_weights else [])):
        if paths:
            commits = tuple(dict.fromkeys(files[path] for path in paths))
            folder = repository_folder(repo_id)
            yield StoredModel(repo_id, owner, folder, tuple(paths), HubName(repo_id), commits, CHECKPOINT)


def _in_ollama() -> Iterator[StoredModel]:
    for model in ollama.models():
        try:
            path = model.gguf()
        except Eagle3Error as error:
            logger.info("%s is left out. %s", model.name, error)
        else:
            yield StoredModel(model.name, ollama.OLLAMA, path, (path,))
