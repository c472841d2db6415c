"""Finds what a model argument names: a GGUF or a checkpoint, on this machine or on the hub."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from eagle3_convert.errors import Eagle3Error, HubError
from eagle3_convert.files.inputs import read_json_object
from eagle3_convert.readers import ollama
from eagle3_convert.readers.config import CheckpointConfig
from eagle3_convert.readers.gguf_header import GgufHeader, read_header, split_names
from eagle3_convert.readers.hub_names import HubName, has_tag, parse_hub_name
from eagle3_convert.readers.sidecars import DRAFTER_MARKS, best_sidecar

if TYPE_CHECKING:
    from eagle3_convert.readers.hub import Repository

ModelArgument = str | os.PathLike[str]

# Such a name is looked for on the hub before Ollama is asked: it has no tag, or a quantisation as its tag.
_SHORT_HUB_NAME = re.compile(r"[^/]+/[^/:]+(:(UD-)?(I?Q|B?F)[0-9]\w*)?", re.IGNORECASE)
_CHECKPOINT_FILE = re.compile(
    r"(config|generation_config|added_tokens|chat_template|tokenizer.*|.*\.index)\.json"
    r"|tokenizer\.model|mask_embedding\.pt|.*\.(safetensors|bin|jinja)"
)
_DEFAULT_QUANTISATIONS = ("Q4_K_M", "Q8_0")  # in the order that llama.cpp's -hf tries them
_NEVER_MODELS = ("mmproj", "imatrix")


@dataclass(frozen=True)
class Gguf:
    """A GGUF file, on this machine or in a repository on the hub."""

    argument: str  # what the user typed, or its short form if that was an address
    file: str  # a local path, or a name in the repository
    repository: "Repository | None" = None
    quantisation: str | None = None  # the argument's tag after a colon, in capitals

    @cached_property
    def header(self) -> GgufHeader:
        """Returns the header, without downloading the weights."""
        return self.repository.gguf_header(self.file) if self.repository else read_header(Path(self.file))

    def local_files(self) -> list[Path]:
        return [] if self.repository else [Path(self.file)]

    def fingerprint(self) -> str:
        """Returns text that changes whenever the file does."""
        hub = self.repository
        return hub.fingerprint(self.file) if hub else _file_fingerprint(Path(self.file))

    def fetch(self) -> Path:
        """Returns the local path of the first part, after downloading all parts if necessary."""
        return self.repository.fetch_gguf(self.file) if self.repository else Path(self.file)

    def bytes_to_download(self) -> int:
        """Returns the total size of the parts that are not on this machine yet."""
        if self.repository is None or self.repository.local_gguf(self.file):
            return 0
        return self.repository.bytes_to_download(split_names(self.file))

    def sidecars(self, marks: Iterable[str] = DRAFTER_MARKS) -> list["Gguf"]:
        """Returns, for each mark, the file of the same repository that llama.cpp would draft with."""
        if (hub := self.repository) is None:
            return []
        files = (best_sidecar(hub.files, self.file, mark, self.quantisation) for mark in marks)
        return [
            Gguf(str(HubName(hub.id, file, hub.revision)), file, hub) for file in dict.fromkeys(files) if file
        ]


@dataclass(frozen=True)
class Checkpoint:
    """A folder in Hugging Face's layout. A repository's files are downloaded only when asked for."""

    argument: str  # what the user typed
    place: "Path | Repository"
    quantisation: str | None = None  # the argument's tag after a colon, in capitals
    subfolder: str = ""  # the path within a repository, ending in a slash

    @property
    def name(self) -> str:
        """Returns the name of the folder, or of the repository without its owner."""
        if isinstance(self.place, Path):
            return self.place.resolve().name
        return "-".join(f"{self.place.id}/{self.subfolder}".strip("/").split("/")[1:])

    def has(self, name: str) -> bool:
        if isinstance(self.place, Path):
            return os.path.lexists(self.place / name)
        return self.subfolder + name in self.place.files

    def fetch(self, name: str) -> Path:
        """Returns the local path of one file, after downloading it if necessary."""
        return (
            self.place / name if isinstance(self.place, Path) else self.place.download(self.subfolder + name)
        )

    def bytes_to_download(self) -> int:
        """Returns the total size of the files that a conversion may still have to download."""
        if isinstance(self.place, Path):
            return 0
        names = [
            name.removeprefix(self.subfolder) for name in self.place.files if name.startswith(self.subfolder)
        ]
        unused = (".bin",) if self.place.has(".safetensors") else ()
        needed = [name for name in names if "/" not in name and _CHECKPOINT_FILE.fullmatch(name)]
        return self.place.bytes_to_download(
            self.subfolder + name for name in needed if not name.endswith(unused)
        )

    def lacks(self, message: str) -> Eagle3Error:
        """Returns the error for a missing file, or the hub's failure if that may be why it is missing."""
        return Eagle3Error(message) if isinstance(self.place, Path) else self.place.lacks(message)

    @cached_property
    def config(self) -> CheckpointConfig:
        return CheckpointConfig(
            read_json_object(self.fetch("config.json")), f"The config.json of {self.argument}"
        )

    def local_files(self) -> list[Path]:
        """Returns the local files that a conversion reads, without the logs and outputs saved beside them."""
        paths = sorted(self.place.iterdir()) if isinstance(self.place, Path) else []
        return [path for path in paths if _CHECKPOINT_FILE.fullmatch(path.name) and path.is_file()]

    def fingerprint(self) -> str:
        """Returns text that changes whenever the checkpoint does."""
        if isinstance(self.place, Path):
            return "\n".join(map(_file_fingerprint, self.local_files()))
        return f"{self.place.id}@{self.place.commit}{self.subfolder}"


Source = Gguf | Checkpoint


def _file_fingerprint(path: Path) -> str:
    status = path.stat()
    return f"{path.resolve()} {status.st_size} {status.st_mtime_ns}"


def locate(argument: "ModelArgument | Source", *, drafter: bool = False) -> Source:
    """Interprets a model argument.

    In a repository that holds GGUFs of both a target and a drafter, `drafter` says which is wanted.
    """
    if isinstance(argument, Source):
        return argument
    # This uses os.path because pathlib raises for overlong names and unknown users.
    text = os.fspath(argument)
    name, colon, tag = text.rpartition(":")
    if not colon or os.path.exists(os.path.expanduser(text)) or not re.fullmatch(r"[\w.-]+", tag):
        name, tag = text, ""
    path = os.path.expanduser(name)
    if os.path.isdir(path):
        return _locate_folder(text, Path(path), tag.upper() or None)
    if os.path.isfile(path) and not tag:
        if path.endswith((".safetensors", ".json")):
            raise Eagle3Error(f"{text} is one file of a checkpoint. Pass its folder instead.")
        return Gguf(text, path)
    found = None if ollama.names_its_registry(text) else parse_hub_name(text)
    is_mistyped_path = found and found.path and not found.has_host and os.path.isdir(text.partition("/")[0])
    if found and not is_mistyped_path:
        return _locate_by_name(text, found, drafter)
    if in_ollama := ollama.find_model(text):
        return _from_ollama(in_ollama)
    raise _not_found(text)


def _not_found(text: str) -> Eagle3Error:
    cause = f"Cannot find the model {text!r}."
    if "://" in text and not ollama.names_its_registry(text):
        return Eagle3Error(
            f"{cause} Only the address of a model on Hugging Face can be downloaded. Pass one such as "
            "https://huggingface.co/org/name, or download the file and pass its path."
        )
    names = ", ".join(model.name for model in ollama.models()[:10])
    return Eagle3Error(
        f"{cause} Pass a GGUF file, a checkpoint folder, a Hugging Face id such as org/name or "
        f"org/name:Q4_K_M, or a model that Ollama has already pulled{f', such as {names}' if names else ''}. "
        "For another model from Ollama's library, run `ollama pull` first."
    )


def require_checkpoint(source: Source) -> Checkpoint:
    """Returns the source if it is a checkpoint, and refuses a GGUF."""
    if isinstance(source, Gguf):
        raise Eagle3Error(
            f"{source.header.name} is already a GGUF, so there is nothing to convert. Give a checkpoint as "
            "SOURCE (the drafter, if the arguments are swapped); a GGUF goes with --target, -m or -md."
        )
    return source


def _locate_folder(argument: str, folder: Path, tag: str | None) -> Checkpoint:
    checkpoint = Checkpoint(argument, folder, tag)
    if not checkpoint.has("config.json"):
        if inside := sorted(path.parent.name for path in folder.glob("*/config.json")):
            return Checkpoint(argument, folder / _only_subfolder(str(folder), inside), tag)
        raise Eagle3Error(
            f"{folder} has no config.json. Pass the folder that holds the checkpoint, or a GGUF file itself."
        )
    return checkpoint


def _only_subfolder(place: str, names: list[str]) -> str:
    if len(names) > 1:
        choices = ", ".join(f"{place}/{name}" for name in names[:10])
        raise Eagle3Error(
            f"{place} has no config.json, but holds several checkpoints. Pass one of: {choices}."
        )
    return names[0]


def _locate_by_name(text: str, name: HubName, drafter: bool) -> Source:
    """Returns the model of a name that could be the hub's or Ollama's. Each is the other's fallback."""
    in_ollama = ollama.find_model(text)
    # Ollama keeps no drafters from the hub, so a repository's drafter is never the model of the same name.
    if in_ollama and not drafter and not _SHORT_HUB_NAME.fullmatch(text):
        return _from_ollama(in_ollama)
    try:
        return _locate_repository(str(name) if name.has_host else text, name, drafter)
    except Eagle3Error as error:
        if isinstance(error, HubError) and not name.path and not name.revision:
            in_ollama = in_ollama or ollama.find_pulled_from_hub(name.id, name.tag)
        if in_ollama is None:
            raise
    return _from_ollama(in_ollama)


def _from_ollama(model: ollama.OllamaModel) -> Gguf:
    # From here on the file goes by its path, which other programs also understand.
    path = str(ollama.use(model))
    return Gguf(path, path)


def _locate_repository(argument: str, name: HubName, drafter: bool) -> Source:
    # The hub's client is slow to import, and local files don't need it.
    from eagle3_convert.readers.hub import Repository

    repository = Repository.find(name.id, name.revision, "" if name.is_file else name.path)
    if name.is_file:
        return Gguf(argument, _named_file(repository, name.path), repository)
    repo_id, subfolder, tag = name.id, name.path, name.tag
    within = tuple(file for file in repository.files if file.startswith(f"{subfolder}/" if subfolder else ""))
    ggufs = _model_files(within, drafter)
    inside = [file.rpartition("/")[0] for file in repository.files if file.endswith("/config.json")]
    if subfolder and subfolder not in inside and not ggufs:
        raise repository.lacks(f"{repo_id} has no checkpoint in {subfolder}/, and no GGUF. Check the name.")
    if subfolder in inside or (inside and not ggufs and not _has_weights_at_its_root(repository)):
        return Checkpoint(argument, repository, tag, f"{subfolder or _only_subfolder(repo_id, inside)}/")
    if tag and (file := _with_tag(ggufs, tag)):
        return Gguf(argument, file, repository, tag)
    if "config.json" in within and (repository.has(".safetensors", ".bin") or not ggufs):
        return Checkpoint(argument, repository, tag)
    if not ggufs:
        raise repository.lacks(f"{repo_id} has neither a config.json nor a GGUF model. Check the name.")
    if tag:
        raise repository.lacks(
            f"{repo_id} has no {tag} file. Choose the tag of one of: {', '.join(ggufs[:30])}."
        )
    if drafter:
        ggufs = [file for file in ggufs if _mark_rank(file) == _mark_rank(ggufs[0])]
    preferred = (_with_tag(ggufs, tag) for tag in _DEFAULT_QUANTISATIONS)
    return Gguf(argument, next(filter(None, preferred), ggufs[0]), repository)


def _named_file(repository: "Repository", path: str) -> str:
    """Returns the first part of the GGUF that was named by any of its parts."""
    if (first := split_names(path)[0]) in repository.files:
        return first
    ggufs = [file for file in repository.files if file.endswith(".gguf") and split_names(file)[0] == file]
    remedy = f"Choose one of: {', '.join(ggufs[:30])}" if ggufs else "It holds no GGUF, so leave the file out"
    raise repository.lacks(f"{repository.id} has no file {path}. {remedy}.")


def _has_weights_at_its_root(repository: "Repository") -> bool:
    return any("/" not in name and name.endswith((".safetensors", ".bin")) for name in repository.files)


def _model_files(files: tuple[str, ...], drafter: bool) -> list[str]:
    """Returns the first parts of the GGUFs that are named like the wanted role, or else of all models.

    Drafters come in the order in which llama.cpp prefers their kinds.
    """
    first_parts = [name for name in files if name.endswith(".gguf") and split_names(name)[0] == name]
    models = list(filter(may_be_a_model, first_parts))
    wanted = [name for name in models if (_mark_rank(name) < len(DRAFTER_MARKS)) == drafter]
    return sorted(wanted, key=_mark_rank) or models


def may_be_a_model(file: str) -> bool:
    """Tells whether a GGUF's name is not that of a vision projector or an importance matrix."""
    return _mark_rank(file, _NEVER_MODELS) == len(_NEVER_MODELS)


def _mark_rank(file: str, marks: tuple[str, ...] = DRAFTER_MARKS) -> int:
    """Returns the index of the first mark that is in a file's name, or the number of marks if none is."""
    name = PurePosixPath(file).name.lower()
    return next((index for index, mark in enumerate(marks) if mark in name), len(marks))


def _with_tag(files: list[str], tag: str) -> str | None:
    return next((file for file in files if has_tag(file, tag)), None)
