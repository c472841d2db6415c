"""Parses the ways in which people write a model on Hugging Face, from org/name to a browser's address."""

import os
import re
from dataclasses import dataclass, field
from urllib.parse import parse_qs, unquote

_PART = r"\w([\w.-]*\w)?"
_ID = re.compile(f"{_PART}/{_PART}", re.ASCII)
_SUBFOLDER = re.compile(f"({_PART}(/{_PART})*)?", re.ASCII)
_REVISION = re.compile(r"\w[\w.+-]*(/\w[\w.+-]*)*", re.ASCII)
_TAG = re.compile(r":([\w.-]+)(?=@|$)")
# A pathlib.Path keeps only one of the scheme's two slashes.
_HOST = r"(https?:/+)?(www\.)?(huggingface\.co|hf\.co)/|hf:/+(models/)?"
# In an address, one of these follows the repository, and is followed by a revision.
_FILE_VIEWS, _FOLDER_VIEWS = ("blob", "resolve", "raw"), ("tree", "commit", "commits")
_NOT_MODELS = ("datasets", "spaces", "collections", "papers", "docs", "blog")


@dataclass(frozen=True)
class HubName:
    """A repository, and what is wanted from it."""

    id: str
    path: str = ""  # a GGUF or a subfolder
    revision: str | None = None  # None means the main branch.
    tag: str | None = None  # a quantisation, in capitals
    has_host: bool = field(default=False, compare=False)  # whether it was written as an address
    names_main: bool = field(default=False, compare=False)  # whether the main branch was written out

    @property
    def is_file(self) -> bool:
        return self.path.lower().endswith(".gguf")

    def __str__(self) -> str:
        """Returns the short form, org/name/path@revision:TAG, without the parts that are not set."""
        parts = zip("/@:", (self.path, self.revision, self.tag), strict=True)
        return self.id + "".join(mark + part for mark, part in parts if part)


def has_tag(file: str, tag: str) -> bool:
    """Tells whether a tag is a whole word of a file's name: F16 is not in BF16, nor Q4_K in Q4_K_M."""
    return re.search(rf"(^|[-./]){re.escape(tag)}[-.]", file, re.IGNORECASE) is not None


def parse_hub_name(text: str) -> HubName | None:
    """Returns what a name or an address asks for, or None if it is not that of a model on the hub."""
    mirror = os.environ.get("HF_ENDPOINT", "").rstrip("/")
    host = re.match(f"{_HOST}|{re.escape(mirror)}/" if mirror else _HOST, text, re.IGNORECASE)
    query = ""
    if host:
        text, _, query = text[host.end() :].partition("#")[0].partition("?")
        text = unquote(text)
    tag = found[1] if (found := _TAG.search(text)) else ""
    text, at, revision = _TAG.sub("", text, count=1).removesuffix("/").partition("@")
    repo_id, inside = "/".join(text.split("/")[:2]), text.split("/")[2:]
    if host and not at and len(inside) > 1 and (view := inside[0]) in _FILE_VIEWS + _FOLDER_VIEWS:
        revision, inside = _split_revision(inside[1:])
        if view in _FILE_VIEWS and inside and not inside[-1].lower().endswith(".gguf"):
            inside.pop()  # One file of a checkpoint stands for its folder.
    elif not inside and (revision.lower().endswith(".gguf") or (host and host[0].startswith("hf:"))):
        revision, inside = _split_revision(revision.split("/"))
    if tag.lower().endswith(".gguf"):  # Ollama takes a file's name as a tag.
        inside, tag = [*inside, tag], ""
    path = parse_qs(query).get("show_file_info", [""])[0]
    name = HubName(
        repo_id,
        path if path.endswith(".gguf") else "/".join(inside),
        None if revision in ("", "main") else revision,
        None if tag.lower() in ("", "latest") else tag.upper(),
        has_host=host is not None,
        names_main=revision == "main",
    )
    return name if _is_valid(name) and (revision or not at) else None


def _split_revision(parts: list[str]) -> tuple[str, list[str]]:
    """Separates a revision from the path after it. A pull request's, such as refs/pr/3, has three parts."""
    length = 3 if parts[0] == "refs" else 1
    return "/".join(parts[:length]), parts[length:]


def _is_valid(name: HubName) -> bool:
    if not _ID.fullmatch(name.id) or "--" in name.id:
        return False
    if name.id.partition("/")[0] in _NOT_MODELS if name.has_host else name.id.lower().endswith(".gguf"):
        return False
    if name.revision and not _REVISION.fullmatch(name.revision):
        return False
    if not name.is_file:
        return _SUBFOLDER.fullmatch(name.path) is not None
    is_inside = not {"", ".", ".."} & set(re.split(r"[/\\]", name.path))
    return is_inside and name.path.isprintable() and not name.tag
