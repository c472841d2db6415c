"""Reads caches in Hugging Face's layout, which llama.cpp also uses, without asking the hub.

A repository's folder has the files' contents in blobs/, links to them in snapshots/COMMIT/, and the commit of
each branch in refs/.
"""

import os
import re
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.files.inputs import paths_matching, read_text
from eagle3_convert.files.records import Records

CHECKPOINT_WEIGHTS = (".safetensors", ".bin")

_SHARD = re.compile(r"-\d{5}-of-(\d{5})\.\w+$")
# We download by commit, for which the hub's client writes nothing in refs/.
_REVISIONS = Records("revisions", "repository", "revision", "commit")


def hub_cache() -> Path:
    return Path(constants.HF_HUB_CACHE)


def repository_folder(repo_id: str, cache: Path | None = None) -> Path:
    return (cache or hub_cache()) / f"models--{repo_id.replace('/', '--')}"


def repositories_in(cache: Path) -> list[str]:
    folders = paths_matching(cache, "models--*--*")
    return [folder.name.removeprefix("models--").replace("--", "/") for folder in folders]


def files_in(folder: Path, pattern: str = "*") -> list[str]:
    """Returns the relative names of the files under a folder, leaving out broken links."""
    paths = paths_matching(folder, f"**/{pattern}")
    return [path.relative_to(folder).as_posix() for path in paths if os.path.isfile(path)]


def remember_revision(repo_id: str, revision: str, commit: str) -> None:
    """Records that a revision has pointed to a commit, so that it can be found offline."""
    _REVISIONS.save((repo_id, revision, commit), repository=repo_id, revision=revision, commit=commit)


def _remembered(repo_id: str) -> list[dict[str, str]]:
    return [each for each in _REVISIONS.all() if each["repository"].lower() == repo_id.lower()]


def is_of_revision(commit: str, repo_id: str, revision: str | None, cache: Path | None = None) -> bool:
    """Tells whether a revision is known to have pointed to a commit. With no revision, any commit will do."""
    if revision is None or (len(revision) >= 5 and commit.startswith(revision.lower())):
        return True
    with suppress(Eagle3Error):
        if read_text(repository_folder(repo_id, cache) / "refs" / revision).strip() == commit:
            return True
    if revision == "main":  # Only other revisions are recorded.
        return all(each["commit"] != commit for each in _remembered(repo_id))
    return any((each["revision"], each["commit"]) == (revision, commit) for each in _remembered(repo_id))


def snapshots_of(repo_id: str, revision: str | None = None, cache: Path | None = None) -> list[Path]:
    """Returns a revision's snapshots, the latest first. Those that were asked for by revision come last."""
    by_revision = {each["commit"] for each in _remembered(repo_id)}
    found = [
        path
        for path in paths_matching(repository_folder(repo_id, cache), "snapshots/*")
        if os.path.isdir(path) and is_of_revision(path.name, repo_id, revision, cache)
    ]
    return sorted(found, key=lambda path: (path.name in by_revision, -_last_download(path)))


def _last_download(snapshot: Path) -> int:
    """Returns when the last file was added. The folder's own time also changes when one is removed."""
    return max(((snapshot / name).lstat().st_mtime_ns for name in files_in(snapshot)), default=0)


def best_snapshot(repo_id: str, revision: str | None, subfolder: str) -> tuple[str, list[str]]:
    """Returns the commit that has the most complete checkpoint, and its files apart from GGUFs."""
    found = [
        (path.name, [name for name in files_in(path) if not name.endswith(".gguf")])
        for path in snapshots_of(repo_id, revision)
    ]
    return max(found, key=lambda each: _completeness(each[1], subfolder), default=("", []))


def _completeness(files: list[str], subfolder: str) -> tuple[bool, bool, bool]:
    """Tells whether a checkpoint's files have a config, any weights, and every shard."""
    inside = [name for name in files if name.startswith(f"{subfolder}/" if subfolder else "")]
    weights = [name for name in inside if name.endswith(CHECKPOINT_WEIGHTS)]
    totals = [int(found[1]) for name in weights if (found := _SHARD.search(name))]
    has_config = any(name.rpartition("/")[2] == "config.json" for name in inside)
    return has_config, bool(weights), len(totals) >= min(totals, default=0)
