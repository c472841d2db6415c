"""Downloads the GGUF that `Llama.from_pretrained` names."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

import huggingface_hub

from eagle3_convert.readers.gguf_header import split_names
from eagle3_convert.readers.hub import Repository
from eagle3_convert.readers.sources import ModelArgument
from eagle3_gguf.api.llama_cpp_python.errors import ArgumentError

_MAX_LISTED = 30


def _first_parts(files: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(split_names(name)[0] for name in files))


def _only_match(repository: Repository, pattern: str) -> str:
    """Returns the file that a name or a pattern picks. The parts of a split GGUF count as its first."""
    matches = _first_parts(
        [name for name in repository.files if name == pattern or fnmatchcase(name, pattern)]
    )
    if len(matches) == 1:
        return matches[0]
    choices = matches or _first_parts([name for name in repository.files if name.endswith(".gguf")])
    problem = f"{len(matches) or 'No'} files of {repository.id} match {pattern!r}."
    remedy = f"Give one of: {', '.join(choices[:_MAX_LISTED])}." if choices else "It holds no GGUF."
    raise ArgumentError(f"{problem} {remedy}") if matches else repository.lacks(f"{problem} {remedy}")


def _download(
    repository: Repository, name: str, local_dir: ModelArgument | None, cache_dir: ModelArgument | None
) -> Path:
    if local_dir is None and cache_dir is None:
        return repository.download(name)
    local, cache = (folder and Path(folder) for folder in (local_dir, cache_dir))
    try:
        path = huggingface_hub.hf_hub_download(
            repository.id, name, revision=repository.commit, local_dir=local or None, cache_dir=cache or None
        )
    except Exception as error:  # The client lets through the errors of several transports.
        detail = str(error).partition("\n")[0][:200]
        raise ArgumentError(
            f"Cannot download {name} of {repository.id} to {local or cache} ({detail}). Check the folder and "
            "the network connection; for a gated repository, set HF_TOKEN."
        ) from error
    return Path(path)


def download_model(
    repo_id: str, patterns: Sequence[str], local_dir: ModelArgument | None, cache_dir: ModelArgument | None
) -> Path:
    """Downloads the file that each pattern picks, with all its parts, and returns the path of the first."""
    repository = Repository.find(repo_id)
    parts = [part for pattern in patterns for part in split_names(_only_match(repository, pattern))]
    first, *_ = [_download(repository, part, local_dir, cache_dir) for part in dict.fromkeys(parts)]
    return first
