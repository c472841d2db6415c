"""Names the models that a server offers, and reads what it can say of each without loading it."""

import logging
import math
import os
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from gguf import LlamaFileType

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.files.text import lossy_text, valid_text
from eagle3_convert.readers.gguf_header import GgufHeader, split_names, split_stem
from eagle3_convert.readers.sources import Gguf, ModelArgument, may_be_a_model
from eagle3_gguf.loading.listing import kind_of_gguf
from eagle3_gguf.models.inventory import size_of
from eagle3_gguf.models.origins import MODEL

MAX_DEPTH = 3  # LM Studio keeps a model at PUBLISHER/REPOSITORY/FILE.
_FILE_TYPES = {each.value: each.name.partition("_")[2] for each in LlamaFileType}

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelFacts:
    """The small part of a GGUF's header that describes it to a client."""

    size: int  # in bytes
    modified: float  # in seconds since the epoch
    parameters: int
    architecture: str
    quantisation: str
    template: str
    metadata: dict[str, str | float]  # Arrays, such as the vocabulary, are left out.

    @classmethod
    def of(cls, path: Path, header: GgufHeader, template: str | None = None) -> "ModelFacts":
        """Describes the GGUF at `path`. A `template` replaces its own chat template."""
        metadata: dict[str, str | float] = {}
        for key, entry in header.metadata.items():
            if isinstance(entry.value, bytes):
                metadata[key] = lossy_text(entry.value)
            elif isinstance(entry.value, int | float) and math.isfinite(entry.value):
                metadata[key] = entry.value
        own_template = str(metadata.pop("tokenizer.chat_template", ""))
        file_type = metadata.get("general.file_type")
        return cls(
            size_of(map(path.with_name, split_names(path.name))),
            path.stat().st_mtime,
            sum(math.prod(tensor.shape) for tensor in header.tensors.values()),
            header.architecture,
            _FILE_TYPES.get(file_type, "unknown") if isinstance(file_type, int) else "unknown",
            template or own_template,
            metadata,
        )


def name_of(model: ModelArgument) -> str:
    """Returns the name in the API of a model from the command line: its file's name, or what was typed."""
    return valid_text(Path(os.path.abspath(model)).name if os.path.exists(model) else model)


def matching_name(name: str, names: Iterable[str]) -> str | None:
    """Returns the one of `names` that a client means. Case, `:latest` and `.gguf` do not matter."""

    def folded(text: str) -> str:
        return text.lower().removesuffix(":latest").removesuffix(".gguf")

    return next((each for each in names if folded(each) == folded(name)), None)


def requested_name(name: str, names: Collection[str]) -> str | None:
    """Like `matching_name`, but a tag such as `:Q8_0` may be left out if the model has no other."""
    tagged = [each for each in names if each.rpartition(":")[0].lower() == name.lower()]
    return matching_name(name, names) or (tagged[0] if name and len(tagged) == 1 else None)


def _ggufs_in(folder: Path) -> Iterator[Path]:
    for depth in range(MAX_DEPTH):
        for path in sorted(folder.glob("*/" * depth + "*.gguf")):
            is_hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
            if not is_hidden and may_be_a_model(path.name) and split_names(path.name)[0] == path.name:
                yield path


def models_in(folder: Path) -> list[tuple[str, Path]]:
    """Returns the targets in a folder, each named by its path there, without the file's ending."""
    if not os.path.isdir(folder):
        raise Eagle3Error(f"{folder} is not a folder. Give --models-dir one that holds GGUF files.")
    found = []
    for path in _ggufs_in(folder):
        try:
            if kind_of_gguf(Gguf(str(path), str(path))) == MODEL:
                found.append((valid_text(split_stem(path.relative_to(folder).as_posix())), path))
        except Eagle3Error as error:
            logger.warning("A file in --models-dir is left out. %s", error)
    if not found:
        raise Eagle3Error(
            f"{folder} has no model within {MAX_DEPTH} levels. Give --models-dir a folder of GGUF files."
        )
    return found
