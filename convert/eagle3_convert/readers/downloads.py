"""Keeps track of our own downloads in the Hugging Face cache, so that no other program's are ever removed.

Each download leaves a receipt in our cache folder. A file is ours alone while it is the one on the receipt,
and no other program has used its repository.
"""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub as hf
from huggingface_hub.utils import WeakFileLock

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.files.inputs import paths_matching
from eagle3_convert.files.records import Records, stamp
from eagle3_convert.readers.snapshots import files_in, hub_cache, repository_folder

_RECEIPTS = Records("downloads", "repository", "revision", "commit", "file", "stamp")
_IN_PROGRESS = Records("downloading", "repository", "etag")
# Other programs ask for a branch or for a whole snapshot, which leaves files in these folders. We do neither.
_SIGNS_OF_OTHERS = ("refs", "trees")


@dataclass(frozen=True)
class Download:
    """A file that we put in the Hugging Face cache."""

    repository: str
    revision: str | None  # the branch, tag or commit that the user named
    is_ours_alone: bool


def _path(repo_id: str, commit: str, file: str) -> Path:
    return repository_folder(repo_id) / "snapshots" / commit / file


def keep_receipt(repo_id: str, revision: str | None, commit: str, file: str) -> None:
    path = _path(repo_id, commit, file)
    with suppress(OSError):
        record = {"repository": repo_id, "revision": revision or "", "commit": commit, "file": file}
        _RECEIPTS.save(os.path.abspath(path), **record, stamp=stamp(path.lstat()))


def our_downloads() -> dict[Path, Download]:
    """Returns the files that we downloaded and that are still there, by their paths in the snapshots."""
    receipts: dict[str, dict[Path, str]] = {}
    for each in _RECEIPTS.all():
        path = _path(each["repository"], each["commit"], each["file"])
        if os.path.isfile(path) and stamp(path.lstat()) == each["stamp"]:
            receipts.setdefault(each["repository"], {})[path] = each["revision"]
    found = {}
    for repo_id, revisions in receipts.items():
        folder = repository_folder(repo_id)
        is_shared = any(files_in(folder / name) for name in _SIGNS_OF_OTHERS)
        links = {folder / "snapshots" / name for name in files_in(folder / "snapshots")}
        blobs_of_others = set(map(os.path.realpath, links - revisions.keys()))
        for path, revision in revisions.items():
            is_ours_alone = not is_shared and os.path.realpath(path) not in blobs_of_others
            found[path] = Download(repo_id, revision or None, is_ours_alone)
    return found


def remove_downloads(paths: Collection[Path]) -> None:
    """Removes those of the files that are ours alone, with the blobs that nothing else links to."""
    ours = {path: each for path, each in our_downloads().items() if path in paths and each.is_ours_alone}
    if not ours:
        return
    # The client does the removing, because it knows which blobs several repositories share.
    cache, wanted = hf.scan_cache_dir(hub_cache()), set(map(_link_itself, ours))
    files = [file for repo in cache.repos for revision in repo.revisions for file in revision.files]
    cache.delete_files(*(file for file in files if _link_itself(file.file_path) in wanted)).execute()
    for path, download in ours.items():
        if os.path.lexists(path):
            raise Eagle3Error(
                f"Cannot remove {path}, because Hugging Face's client finds its folder damaged. "
                f"If no other program needs it, delete {repository_folder(download.repository)}."
            )
        _RECEIPTS.drop(os.path.abspath(path))
    for repo_id in {download.repository for download in ours.values()}:
        _remove_empty_folders(repository_folder(repo_id))


def _link_itself(path: Path) -> Path:
    """Resolves the folders of a path, but not its last part."""
    return path.parent.resolve() / path.name


def _remove_empty_folders(repository: Path) -> None:
    """Removes empty snapshots, and the repository's folder if no file is left in it."""
    is_empty = not any(names for _, _, names in os.walk(repository))
    for top in [repository] if is_empty else paths_matching(repository, "snapshots/*"):
        for folder, _, _ in os.walk(top, topdown=False):
            with suppress(OSError):
                os.rmdir(folder)


@contextmanager
def in_progress(repo_id: str, etag: str | None) -> Iterator[None]:
    """Keeps a record of a download while it runs, which stays only if the process is killed."""
    if etag:
        _IN_PROGRESS.save((repo_id, etag), repository=repo_id, etag=etag)
    try:
        yield
    finally:
        _IN_PROGRESS.drop((repo_id, etag))


def sweep_interrupted() -> None:
    """Removes the partial files of our downloads that were killed. The hub's client never resumes them."""
    for each in _IN_PROGRESS.all():
        folder, etag = repository_folder(each["repository"]), each["etag"]
        partials = paths_matching(folder, f"blobs/{etag}.*.incomplete") if re.fullmatch(r"\w+", etag) else []
        # Whoever is downloading the file holds this lock. Failing to get it in time is an OSError.
        lock = hub_cache() / ".locks" / folder.name / f"{etag}.lock"
        if partials:
            with suppress(OSError), WeakFileLock(lock, timeout=0.05):
                for path in partials:
                    path.unlink(missing_ok=True)
                _IN_PROGRESS.drop((each["repository"], etag))
