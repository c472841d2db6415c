"""JSON schemas, read as llama-server reads them."""

import json
import re
from collections.abc import Iterator
from typing import Any

from eagle3_convert.errors import Eagle3Error
from eagle3_gguf.text.grammars.rules import Rules

Schema = dict[str, Any]

MAX_SCHEMA_CHARACTERS = 1 << 17
MAX_PROPERTIES = 400  # of one object

_OPTIONS = {
    "whitespace_pattern": r" |\n{1,2}[ \t]{0,20}",  # bounded, or a weak model may write nothing else
    "coerce_one_of": True,
    "json_allow_general_unicode_escapes": True,
    "lenient": True,  # about keywords that no grammar can express, such as uniqueItems
}
# Look-arounds, word boundaries and back-references. Tools that users can't edit often have them.
_NOT_REGULAR = re.compile(r"(?<!\\)(\\\\)*(\(\?<?[=!]|\\[bB1-9k])")
_NAMED_CHILDREN = ("properties", "patternProperties", "$defs", "definitions")
_COMBINATIONS = ("allOf", "anyOf", "oneOf")
_CHILDREN = (*_COMBINATIONS, "items", "prefixItems", "additionalProperties")


def _parts(schema: Any) -> Iterator[Schema]:
    """The schema and all that it holds."""
    if isinstance(schema, list):
        for item in schema:
            yield from _parts(item)
    elif isinstance(schema, dict):
        yield schema
        yield from _parts([schema.get(key) for key in _CHILDREN])
        yield from _parts(
            [list(each.values()) for each in map(schema.get, _NAMED_CHILDREN) if isinstance(each, dict)]
        )


def _merges(part: Schema) -> bool:
    """Whether its properties may come from several places, none of which may then forbid the others'."""
    several = isinstance(part.get("allOf"), list) and len(part["allOf"]) > 1
    return several or ("properties" in part and any(key in part for key in (*_COMBINATIONS, "$ref")))


def _put_required_first(part: Schema) -> None:
    """The order is fixed, and a model that starts with what it must give can then still add the rest."""
    properties, required = part.get("properties"), part.get("required")
    if isinstance(properties, dict) and isinstance(required, list):
        part["properties"] = dict(sorted(properties.items(), key=lambda item: item[0] not in required))


def _close(part: Schema) -> None:
    """Left open, an object lets a model add properties for ever."""
    properties, required = part.get("properties"), part.get("required", [])
    if isinstance(properties, dict) and isinstance(required, list):
        part.setdefault("type", "object")
        unlisted = [name for name in required if isinstance(name, str) and name not in properties]
        properties |= dict.fromkeys(unlisted, part.get("additionalProperties") or True)
        part.setdefault("additionalProperties", False)


def add_schema(rules: Rules, schema: Schema) -> str:
    """Returns the name of a rule for one JSON value."""
    if len(text := json.dumps(schema)) > MAX_SCHEMA_CHARACTERS:
        raise Eagle3Error(
            f"A JSON schema is over the limit of {MAX_SCHEMA_CHARACTERS} characters. Simplify it."
        )
    parts = list(_parts(schema := json.loads(text)))
    if any(not str(part.get("$ref", "#")).startswith("#") for part in parts):
        raise Eagle3Error("A JSON schema has a $ref outside itself, and nothing is fetched. Put it in $defs.")
    members = [part.get(key) for part in parts for key in ("properties", "required")]
    if any(isinstance(each, dict | list) and len(each) > MAX_PROPERTIES for each in members):
        raise Eagle3Error(
            f"An object in a JSON schema is over the limit of {MAX_PROPERTIES} properties. Split it."
        )
    may_close = not any(map(_merges, parts))
    for part in parts:
        if _NOT_REGULAR.search(str(part.get("pattern"))):
            del part["pattern"]
        _put_required_first(part)
        if may_close:
            _close(part)
    return rules.rule("%json " + json.dumps(schema | {"x-guidance": _OPTIONS}))
