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


def _download_to(repository: Repository, name: str, local_dir: Path | None, cache_dir: Path | None) -> Path:
    try:
        path = huggingface_hub.hf_hub_download(
            repository.id, name, revision=repository.commit, local_dir=local_dir, cache_dir=cache_dir
        )
    except Exception as error:  # The client lets through the errors of several transports.
        detail = str(error).partition("\n")[0][:200]
        raise ArgumentError(
            f"Cannot download {name} of {repository.id} to {local_dir or cache_dir} ({detail}). Check the "
            "folder and the network connection; for a gated repository, set HF_TOKEN."
        ) from error
    return Path(path)


def download_model(
    repo_id: str, patterns: Sequence[str], local_dir: ModelArgument | None, cache_dir: ModelArgument | None
) -> Path:
    """Downloads the file that each pattern picks, with all its parts, and returns the path of the first.

    With neither folder, a GGUF that another program has downloaded is used where it is.
    """
    repository = Repository.find(repo_id)
    names = list(dict.fromkeys(_only_match(repository, pattern) for pattern in patterns))
    local, cache = (Path(folder).expanduser() if folder else None for folder in (local_dir, cache_dir))
    if local or cache:
        paths = [_download_to(repository, part, local, cache) for name in names for part in split_names(name)]
    else:
        paths = [
            (repository.fetch_gguf if name.endswith(".gguf") else repository.download)(name) for name in names
        ]
    return paths[0]
