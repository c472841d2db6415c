"""Lists and downloads Hugging Face repositories, and explains why either failed."""

import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub as hf
from huggingface_hub import constants
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, RepositoryNotFoundError
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.files.inputs import MIB, describe_size
from eagle3_convert.files.outputs import DISK_FULL
from eagle3_convert.readers.gguf_header import GgufHeader, IncompleteHeaderError, parse_header, read_header

LISTING_TIMEOUT_SECONDS = 10
WEIGHT_FILES = (".safetensors", ".bin", ".gguf")

_LOCAL_REMEDY = "pass the path of a GGUF file or checkpoint folder that is already on this machine"

logger = logging.getLogger(__name__)


def _explain(repo_id: str, error: BaseException) -> Eagle3Error:
    """Returns an error that names the first recognised failure in the exception's chain of causes."""
    cause: BaseException | None = error
    while cause is not None:
        status = cause.response.status_code if isinstance(cause, HfHubHTTPError) else None
        if isinstance(cause, RepositoryNotFoundError) and not isinstance(cause, GatedRepoError):
            return Eagle3Error(
                f"{repo_id} is neither a path on this machine nor a Hugging Face repository that you can "
                "see. Check the spelling; for a private repository, set HF_TOKEN."
            )
        if status in (401, 403):
            return Eagle3Error(
                f"Hugging Face refused access to {repo_id} (HTTP {status}): it is gated or private. Accept "
                f"its terms on its page and set HF_TOKEN to your access token, or {_LOCAL_REMEDY}."
            )
        if status is not None:
            return Eagle3Error(
                f"Hugging Face answered HTTP {status} for {repo_id}. "
                f"Check the name and try again, or {_LOCAL_REMEDY}."
            )
        if isinstance(cause, OSError) and cause.errno in DISK_FULL:
            return Eagle3Error(
                f"The disk is full: cannot download {repo_id} to {constants.HF_HUB_CACHE}. "
                "Free some space, or set HF_HOME to a folder on another disk."
            )
        if isinstance(cause, OSError) and cause.filename:
            return Eagle3Error(
                f"Cannot store {repo_id} in {constants.HF_HUB_CACHE}: {cause.strerror}. "
                "Set HF_HOME to a folder that you can write to."
            )
        cause = cause.__cause__
    detail = "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else str(error).partition("\n")[0][:200]
    return Eagle3Error(
        f"Cannot download {repo_id} from Hugging Face ({detail}). "
        f"Check the network connection and try again, or {_LOCAL_REMEDY}."
    )


@contextmanager
def _explained(repo_id: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The client lets through the errors of several transports.
        raise _explain(repo_id, error) from error


def _snapshots(repo_id: str) -> Path:
    return Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repo_id, repo_type="model"), "snapshots")


def _files_in(folder: Path) -> tuple[str, ...]:
    return tuple(path.relative_to(folder).as_posix() for path in sorted(folder.rglob("*")) if path.is_file())


@dataclass(frozen=True)
class Repository:
    """One commit of a repository."""

    id: str
    commit: str
    files: tuple[str, ...]
    # This is set if the hub did not answer, and then `files` lists only those in the download cache.
    failure: Eagle3Error | None = None

    @classmethod
    def find(cls, repo_id: str) -> "Repository":
        """Returns the newest commit or, if the hub does not answer, the last with downloaded weights."""
        try:
            with _explained(repo_id):
                info = hf.model_info(repo_id, timeout=LISTING_TIMEOUT_SECONDS)
            return cls(repo_id, info.sha or "main", tuple(file.rfilename for file in info.siblings or ()))
        except Eagle3Error as failure:
            snapshots = sorted(_snapshots(repo_id).glob("*"), key=os.path.getmtime, reverse=True)
            found = [
                cls(repo_id, path.name, files, failure) for path in snapshots if (files := _files_in(path))
            ]
            if not found:
                raise
            logger.info("The hub did not give %s, so using what was downloaded before", repo_id)
            return max(found, key=lambda repository: repository.has(*WEIGHT_FILES))

    def has(self, *suffixes: str) -> bool:
        """Tells whether the name of any file ends in one of the suffixes."""
        return any(name.endswith(suffixes) for name in self.files)

    def lacks(self, message: str) -> Eagle3Error:
        """Returns the error for a missing file, or the hub's failure if that may be why it is missing."""
        return self.failure or Eagle3Error(message)

    def _cached(self, name: str) -> Path | None:
        path = hf.try_to_load_from_cache(self.id, name, revision=self.commit)
        return Path(path) if isinstance(path, str) else None

    def bytes_to_download(self, names: Iterable[str]) -> int:
        """Returns the total size of the named files that are not in the download cache.

        A file whose size the hub does not give counts as empty, and downloading it will explain why.
        """
        total = 0
        for name in names:
            if not self._cached(name):
                with suppress(Eagle3Error), _explained(self.id):
                    total += (
                        hf.get_hf_file_metadata(hf.hf_hub_url(self.id, name, revision=self.commit)).size or 0
                    )
        return total

    def download(self, name: str) -> Path:
        """Returns a file's path in the download cache, after downloading it if necessary."""
        if cached := self._cached(name):
            return cached
        size = self.bytes_to_download([name]) if name.endswith(WEIGHT_FILES) else 0
        logger.info("Downloading %s from %s%s", name, self.id, f" ({describe_size(size)})" if size else "")
        with _explained(self.id):
            return Path(hf.hf_hub_download(self.id, name, revision=self.commit))

    def gguf_header(self, name: str) -> GgufHeader:
        """Returns a GGUF's header, which is fetched by HTTP ranges so that the weights stay on the hub."""
        if cached := self._cached(name):
            return read_header(cached)
        data = b""
        while True:
            wanted = max(MIB, len(data) // 2)
            piece = self._read_range(name, len(data), wanted)
            data += piece
            try:
                return parse_header(data, f"{self.id}/{name}")
            except IncompleteHeaderError:
                if len(piece) < wanted:
                    raise

    def _read_range(self, name: str, start: int, size: int) -> bytes:
        url = hf.hf_hub_url(self.id, name, revision=self.commit)
        headers = {**build_hf_headers(), "Range": f"bytes={start}-{start + size - 1}"}
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        with (
            _explained(self.id),
            hf.get_session().stream("GET", url, headers=headers, timeout=timeout) as response,
        ):
            hf_raise_for_status(response)
            skip = 0 if response.status_code == 206 else start  # Some mirrors ignore Range.
            data = bytearray()
            for chunk in response.iter_bytes():
                data += chunk
                if len(data) >= skip + size:
                    break
            return bytes(data[skip : skip + size])
