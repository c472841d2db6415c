"""Reads the file that --chat-template-file names: Jinja, or a JSON file that holds a template."""

import re
from pathlib import Path

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.files.inputs import parse_json, read_text

_KEY = "chat_template"


def read_template(path: Path) -> str:
    """Returns the Jinja source in a file, which may be a `tokenizer_config.json` or `chat_template.json`."""
    source = read_text(path)
    # A template may print JSON, so looking like JSON is not enough.
    looks_like_json = re.match(r'\s*(\{\s*["}]|\[\s*[{"\]])', source)
    if looks_like_json and (path.suffix.lower() == ".json" or re.search(rf'"{_KEY}"\s*:', source)):
        source = _template_in(parse_json(source, path), path)
    if not source.strip():
        raise Eagle3Error(f"The chat template {path} is empty. Pass a file with a Jinja template.")
    return source


def _template_in(settings: object, path: Path) -> str:
    found = settings.get(_KEY) if isinstance(settings, dict) else None
    if isinstance(found, list) and found:
        named = {str(each.get("name")): each.get("template") for each in found if isinstance(each, dict)}
        if named and "default" not in named:
            raise Eagle3Error(
                f"{path} has no default chat template, only {', '.join(named)}. "
                "Save the one that you want as a .jinja file, and pass that."
            )
        found = named.get("default")
    if isinstance(found, str):
        return found
    beside = path.with_name("chat_template.jinja")
    remedy = (
        f"Pass {beside}, which is beside it." if beside.exists() else "Pass a file with a Jinja template."
    )
    raise Eagle3Error(f"{path} is JSON with no template under {_KEY}. {remedy}")
