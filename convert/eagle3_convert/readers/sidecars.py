"""Chooses among the drafters that a repository ships beside its models, by the rules of llama.cpp's -hf.

llama.cpp calls such a file a sidecar.
"""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from eagle3_convert.readers.gguf_header import split_names, split_stem

# One of these is in each sidecar's name. llama.cpp prefers them in this order when it is given no type.
DRAFTER_MARKS = ("mtp-", "dspark-", "dflash-", "eagle3-")


def _bits(tag: str) -> int:
    """Returns the first number in the name of a quantisation, such as 4 for IQ4_XS, or else 0."""
    return int(found[0]) if (found := re.search("[0-9]{1,9}", tag)) else 0


def _tag_of(file: str) -> str:
    return found[1] if (found := re.search(r"[-.](\w+)$", split_stem(file), re.ASCII)) else ""


def best_sidecar(files: Iterable[str], model: str, mark: str, tag: str | None) -> str | None:
    """Returns the file with `mark` that suits the file `model`, which was chosen by `tag`.

    It must be in the model's folder or in one above. The nearest folder wins, then the same tag, and then the
    nearest number of bits. Capitals count, because full models with an MTP head are often named "-MTP-".
    """
    folders, bits = list(PurePosixPath(model).parents), _bits(tag or _tag_of(model))

    def distance(file: str) -> tuple[int, bool, int]:
        has_tag = bool(tag) and f"-{tag}." in file.upper()
        return folders.index(PurePosixPath(file).parent), not has_tag, abs(_bits(_tag_of(file)) - bits)

    marked = (file for file in files if mark in file and file.endswith(".gguf"))
    near = [file for file in marked if PurePosixPath(file).parent in folders and split_names(file)[0] == file]
    return min(near, key=distance, default=None)
