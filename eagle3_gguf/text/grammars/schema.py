"""Turns a JSON schema into a grammar rule, and interprets it as llama-server does."""

import json
import re
from collections.abc import Iterator
from typing import Any

from eagle3_convert.errors import Eagle3Error
from eagle3_gguf.text.grammars.rules import Rules

Schema = dict[str, Any]

MAX_SCHEMA_CHARACTERS = 1 << 17
MAX_PROPERTIES = 400  # This limit is for each object.

_LLGUIDANCE_OPTIONS = {
    # White space is bounded, or a weak model may write nothing else.
    "whitespace_pattern": r" |\n{1,2}[ \t]{0,20}",
    "coerce_one_of": True,
    "json_allow_general_unicode_escapes": True,
    "lenient": True,  # This ignores keywords that no grammar can express, such as uniqueItems.
}
# llguidance has no look-arounds, word boundaries or back-references. A pattern with one is dropped instead of
# refused, since it often comes from a tool that the user cannot edit.
_NOT_REGULAR = re.compile(r"(?<!\\)(\\\\)*(\(\?<?[=!]|\\[bB1-9k])")
_NAMED_CHILDREN = ("properties", "patternProperties", "$defs", "definitions")
_COMBINATIONS = ("allOf", "anyOf", "oneOf")
_CHILDREN = (*_COMBINATIONS, "items", "prefixItems", "additionalProperties")


def subschemas(schema: Any) -> Iterator[Schema]:
    """Yields the schema and every schema that is nested in it."""
    if isinstance(schema, list):
        for item in schema:
            yield from subschemas(item)
    elif isinstance(schema, dict):
        yield schema
        yield from subschemas([schema.get(key) for key in _CHILDREN])
        yield from subschemas(
            [list(each.values()) for each in map(schema.get, _NAMED_CHILDREN) if isinstance(each, dict)]
        )


def _merges_properties(part: Schema) -> bool:
    """Returns whether an object's properties come from several schemas, so that none may forbid the rest."""
    several = isinstance(part.get("allOf"), list) and len(part["allOf"]) > 1
    return several or ("properties" in part and any(key in part for key in (*_COMBINATIONS, "$ref")))


def _put_required_first(part: Schema) -> None:
    """Moves the required properties to the front.

    The grammar fixes their order, and a model that starts with the required ones can then still add the rest.
    """
    properties, required = part.get("properties"), part.get("required")
    if isinstance(properties, dict) and isinstance(required, list):
        part["properties"] = dict(sorted(properties.items(), key=lambda item: item[0] not in required))


def _forbid_other_properties(part: Schema) -> None:
    """Makes `additionalProperties` false by default, or a model could add properties without end."""
    properties, required = part.get("properties"), part.get("required", [])
    if isinstance(properties, dict) and isinstance(required, list):
        part.setdefault("type", "object")
        unlisted = [name for name in required if isinstance(name, str) and name not in properties]
        properties |= dict.fromkeys(unlisted, part.get("additionalProperties") or True)
        part.setdefault("additionalProperties", False)


def add_schema(rules: Rules, schema: Schema, *, sort_keys: bool = False) -> str:
    """Adds a rule for one JSON value that fits `schema`, and returns its name. `schema` is not changed.

    Required properties come first, or with `sort_keys` all come in alphabetical order.
    """
    if len(text := json.dumps(schema)) > MAX_SCHEMA_CHARACTERS:
        raise Eagle3Error(
            f"A JSON schema is over the limit of {MAX_SCHEMA_CHARACTERS} characters. Simplify it."
        )
    parts = list(subschemas(schema := json.loads(text)))
    if any(not str(part.get("$ref", "#")).startswith("#") for part in parts):
        raise Eagle3Error("A JSON schema has a $ref outside itself, and nothing is fetched. Put it in $defs.")
    members = [part.get(key) for part in parts for key in ("properties", "required")]
    if any(isinstance(each, dict | list) and len(each) > MAX_PROPERTIES for each in members):
        raise Eagle3Error(
            f"An object in a JSON schema is over the limit of {MAX_PROPERTIES} properties. Split it."
        )
    may_close = not any(map(_merges_properties, parts))
    for part in parts:
        if _NOT_REGULAR.search(str(part.get("pattern"))):
            del part["pattern"]
        _put_required_first(part)
        if may_close:
            _forbid_other_properties(part)
    return rules.rule(
        "%json " + json.dumps(schema | {"x-guidance": _LLGUIDANCE_OPTIONS}, sort_keys=sort_keys)
    )
