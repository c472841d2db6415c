"""Lists and downloads Hugging Face repositories, and explains why either failed."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import huggingface_hub as hf
from huggingface_hub import constants
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from eagle3_convert.errors import Eagle3Error, HubError
from eagle3_convert.files.inputs import MIB, describe_size
from eagle3_convert.files.outputs import DISK_FULL
from eagle3_convert.files.records import stamp
from eagle3_convert.readers import downloads, ollama, snapshots, stores
from eagle3_convert.readers.gguf_header import (
    GgufHeader,
    IncompleteHeaderError,
    parse_header,
    read_header,
    split_names,
)

LISTING_TIMEOUT_SECONDS = 10
WEIGHT_FILES = (".safetensors", ".bin", ".gguf")

_LOCAL_REMEDY = "pass the path of a GGUF file or checkpoint folder that is already on this machine"

logger = logging.getLogger(__name__)


def _explain(repo_id: str, revision: str | None, error: BaseException) -> HubError:
    """Returns an error that names the first recognised failure in the exception's chain of causes."""
    cause: BaseException | None = error
    while cause is not None:
        status = cause.response.status_code if isinstance(cause, HfHubHTTPError) else None
        if isinstance(cause, RepositoryNotFoundError) and not isinstance(cause, GatedRepoError):
            return HubError(
                f"{repo_id} is neither a path on this machine nor a Hugging Face repository that you can "
                "see. Check the spelling; for a private repository, set HF_TOKEN."
            )
        if revision and isinstance(cause, RevisionNotFoundError):
            return HubError(
                f"{repo_id} has no branch, tag or commit named {revision}. Check it, or leave it out."
            )
        if status in (401, 403):
            return HubError(
                f"Hugging Face refused access to {repo_id} (HTTP {status}): it is gated or private. Accept "
                f"its terms on its page and set HF_TOKEN to your access token, or {_LOCAL_REMEDY}."
            )
        if status is not None:
            return HubError(
                f"Hugging Face answered HTTP {status} for {repo_id}{f'@{revision}' if revision else ''}. "
                f"Check the name and try again, or {_LOCAL_REMEDY}."
            )
        if isinstance(cause, OSError) and cause.errno in DISK_FULL:
            return HubError(
                f"The disk is full: cannot download {repo_id} to {constants.HF_HUB_CACHE}. "
                "Free some space, or set HF_HOME to a folder on another disk."
            )
        if isinstance(cause, OSError) and cause.filename:
            return HubError(
                f"Cannot store {repo_id} in {constants.HF_HUB_CACHE}: {cause.strerror}. "
                "Set HF_HOME to a folder that you can write to."
            )
        cause = cause.__cause__
    if constants.HF_HUB_OFFLINE:
        detail, remedy = "HF_HUB_OFFLINE is set", "Unset it"
    else:
        detail, remedy = str(error).partition("\n")[0][:200], "Check the network connection"
    return HubError(
        f"Cannot download {repo_id}{f'@{revision}' if revision else ''} from Hugging Face ({detail}). "
        f"{remedy} and try again, or {_LOCAL_REMEDY}."
    )


@contextmanager
def _explained(repo_id: str, revision: str | None = None) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The client lets through the errors of several transports.
        raise _explain(repo_id, revision, error) from error


@dataclass(frozen=True)
class Repository:
    """One commit of a repository."""

    id: str
    commit: str
    files: tuple[str, ...]
    # This is set if the hub did not answer, and then `files` lists only those on this machine.
    failure: Eagle3Error | None = None
    revision: str | None = None  # the branch, tag or commit that the user named

    @classmethod
    def find(cls, repo_id: str, revision: str | None = None, subfolder: str = "") -> "Repository":
        """Returns the newest commit of a revision or, if the hub does not answer, what is on this machine.

        That is the best snapshot of the checkpoint in `subfolder`, with the GGUFs of every store.
        """
        downloads.sweep_interrupted()
        try:
            with _explained(repo_id, revision):
                info = hf.model_info(repo_id, revision=revision, timeout=LISTING_TIMEOUT_SECONDS)
        except Eagle3Error as failure:
            commit, files = snapshots.best_snapshot(repo_id, revision, subfolder)
            files += sorted({copy.file for copy in stores.stored_ggufs(repo_id, revision)})
            if not files:
                raise
            logger.info("The hub did not give %s, so using what was downloaded before", repo_id)
            return cls(repo_id, commit, tuple(files), failure, revision)
        commit = info.sha or revision or "main"
        if revision:
            snapshots.remember_revision(repo_id, revision, commit)
        return cls(repo_id, commit, tuple(file.rfilename for file in info.siblings or ()), None, revision)

    def has(self, *suffixes: str) -> bool:
        """Tells whether the name of any file ends in one of the suffixes."""
        return any(name.endswith(suffixes) for name in self.files)

    def lacks(self, message: str) -> Eagle3Error:
        """Returns the error for a missing file, or the hub's failure if that may be why it is missing."""
        return self.failure or Eagle3Error(message)

    def _cached(self, name: str) -> Path | None:
        path = hf.try_to_load_from_cache(self.id, name, revision=self.commit)
        return Path(path) if isinstance(path, str) else None

    @cached_property
    def _known_metadata(self) -> dict[str, hf.HfFileMetadata | None]:
        return {}

    def _metadata(self, name: str) -> hf.HfFileMetadata | None:
        """Returns a file's size and hash, or None if the hub does not give them. It is asked only once."""
        if name not in self._known_metadata and self.failure is None:
            self._known_metadata[name] = None
            with suppress(Eagle3Error), _explained(self.id):
                url = hf.hf_hub_url(self.id, name, revision=self.commit)
                self._known_metadata[name] = hf.get_hf_file_metadata(url)
        return self._known_metadata.get(name)

    def bytes_to_download(self, names: Iterable[str]) -> int:
        """Returns the total size of the named files that are not in the download cache.

        A file whose size the hub does not give counts as empty, and downloading it will explain why.
        """
        missing = (self._metadata(name) for name in names if not self._cached(name))
        return sum(metadata.size or 0 for metadata in missing if metadata)

    def download(self, name: str) -> Path:
        """Returns a file's path in the download cache, after downloading it if necessary."""
        if cached := self._cached(name):
            return cached
        path = self._transfer(name)
        downloads.keep_receipt(self.id, self.revision, self.commit, name)
        return path

    def _transfer(self, name: str, *, again: bool = False) -> Path:
        metadata = self._metadata(name) if name.endswith(WEIGHT_FILES) else None
        size = f" ({describe_size(metadata.size)})" if metadata and metadata.size else ""
        logger.info("Downloading %s from %s%s", name, self.id, size)
        with _explained(self.id), downloads.in_progress(self.id, metadata.etag if metadata else None):
            return Path(hf.hf_hub_download(self.id, name, revision=self.commit, force_download=again))

    @cached_property
    def _known_copies(self) -> dict[str, stores.StoredGguf | None]:
        return {}

    def _copy(self, name: str) -> stores.StoredGguf | None:
        """Returns a GGUF's copy under another commit or in another program's store. It searches only once."""
        if name not in self._known_copies:
            copy = self._known_copies[name] = next(filter(self._is_current, self._candidates(name)), None)
            if copy and copy.store != stores.HUGGING_FACE:
                logger.info("Using the %s that %s downloaded: %s", name, copy.store, copy.path)
        return self._known_copies[name]

    def _candidates(self, name: str) -> Iterator[stores.StoredGguf]:
        metadata = self._metadata(name)
        # Without the hub's hash, only a copy's commit can show that it is of the revision asked for.
        yield from stores.copies_of(self.id, name, None if metadata else self.revision)
        if metadata and split_names(name) == [name] and (blob := ollama.blob_with_hash(metadata.etag or "")):
            yield stores.StoredGguf(ollama.OLLAMA, self.id, name, blob)

    def _is_current(self, copy: stores.StoredGguf) -> bool:
        """Tells whether every part of a copy is the hub's file, as far as the hub says."""
        for name, path in zip(split_names(copy.file), copy.parts, strict=True):
            if (metadata := self._metadata(name)) and not stores.matches(path, metadata.size, metadata.etag):
                logger.info("%s differs from the file on the hub, so it is not used", path)
                return False
        return True

    def local_gguf(self, name: str) -> Path | None:
        """Returns the first part of a GGUF if all its parts are on this machine, whoever downloaded them."""
        if all(map(self._cached, split_names(name))):
            return self._cached(name)
        return copy.path if (copy := self._copy(name)) else None

    def fetch_gguf(self, name: str) -> Path:
        """Returns the first part of a GGUF, after downloading the parts if they are not on this machine."""
        if local := self.local_gguf(name):
            return local
        first, *_ = map(self.download, split_names(name))
        self._repair(name)  # The client links to a blob of the right name without checking it.
        return first

    def fingerprint(self, name: str) -> str:
        """Returns text that changes whenever a GGUF does."""
        commit = self.commit
        if self.failure and not self._cached(name) and (copy := self._copy(name)):
            commit = copy.commit or stamp(copy.path.stat())
        return f"{self.id}@{commit}/{name}"

    def _repair(self, name: str) -> bool:
        """Downloads a GGUF's cached parts again if their size is wrong, and tells whether any was."""
        damaged = [
            part
            for part in split_names(name)
            if (path := self._cached(part))
            and (metadata := self._metadata(part))
            and metadata.size not in (None, path.stat().st_size)
        ]
        for part in damaged:
            logger.warning("The downloaded %s is damaged, so it is downloaded again.", part)
            self._transfer(part, again=True)
        return bool(damaged)

    def gguf_header(self, name: str) -> GgufHeader:
        """Returns a GGUF's header, which is fetched by HTTP ranges so that the weights stay on the hub."""
        if local := self.local_gguf(name):
            try:
                return read_header(local)
            except Eagle3Error:
                if not self._repair(name):
                    raise
            return read_header(local)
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
