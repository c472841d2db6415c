"""Reads the names and types of a tool's parameters from its JSON schema."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from eagle3_gguf.text.grammars.schema import Schema

_MAX_DEPTH = 3  # Unions and references are expanded to this depth.
_MAX_OPTIONS = 16  # The value of a larger union is written as JSON, even if it is a string.
_MAX_PLAIN_PARTS = 1000  # References can multiply a schema, so a copy stops expanding after this many parts.


def keyword(schema: Any, key: str, kind: type) -> Any:
    """Returns a keyword's value, or an empty `kind` if it is missing or has another type."""
    value = schema.get(key) if isinstance(schema, dict) else None
    return value if isinstance(value, kind) else kind()


def options_of(schema: Any, root: Schema, depth: int = 0) -> list[Schema]:
    """Expands unions and references into schemas of one type each. A value must fit one of them."""
    if not isinstance(schema, dict):
        return [{}]
    if depth == _MAX_DEPTH:
        return [schema]
    *path, name = keyword(schema, "$ref", str).split("/")
    members = keyword(schema, "anyOf", list) or keyword(schema, "oneOf", list)
    if len(path) == 2 and name in keyword(root, path[1], dict):
        members = [root[path[1]][name]]
    elif len(keyword(schema, "allOf", list)) == 1:
        members = schema["allOf"]
    members = members or [schema | {"type": kind} for kind in keyword(schema, "type", list)]
    found = [
        option for member in members[: _MAX_OPTIONS + 1] for option in options_of(member, root, depth + 1)
    ]
    return found if 0 < len(found) <= _MAX_OPTIONS else [schema]


def choices_of(option: Schema) -> list[Any]:
    """Returns the values that `const` or `enum` lists, if either is there."""
    return [option["const"]] if "const" in option else keyword(option, "enum", list)


def string_choices(option: Schema) -> list[str]:
    takes_text = option.get("type", "string") == "string"
    return [choice for choice in choices_of(option) if isinstance(choice, str) and takes_text]


def is_free_text(option: Schema) -> bool:
    """Returns whether the option is a string that is not limited to listed choices."""
    is_structured = any(key in option for key in ("properties", "items", "$ref", "allOf", "anyOf", "oneOf"))
    return not choices_of(option) and option.get("type", None if is_structured else "string") == "string"


def is_always_text(option: Schema) -> bool:
    """Returns whether every value that fits the option is a string."""
    return option.get("type") == "string" or 0 < len(string_choices(option)) == len(choices_of(option))


def self_contained(schema: Schema, root: Schema) -> Schema:
    """Returns a part of `root` as a schema of its own, in which references still resolve."""
    reference = '"$ref": "#'
    if reference not in json.dumps(schema):
        return schema
    moved: Schema = json.loads(
        json.dumps(schema | {"$defs": {"root": root}}).replace(reference, f"{reference}/$defs/root")
    )
    return moved


def plain_schema(schema: Schema) -> Schema:
    """Returns a rough copy of a schema in which every part has one type and a description.

    It is for the chat templates that walk a schema, and fail on unions, references or missing keywords.
    """
    return _plain(schema, schema, 0, iter(range(_MAX_PLAIN_PARTS, 0, -1)))


def _plain(schema: Any, root: Schema, depth: int, room: Iterator[int]) -> Schema:
    options = options_of(schema, root)
    option = next((each for each in options if each.get("type") != "null"), options[0])
    kind = option.get("type", "object" if "properties" in option or not depth else "")
    kind = kind if kind in ("object", "array", "integer", "number", "boolean") else "string"
    plain: Schema = {"type": kind, "description": keyword(schema, "description", str)}
    if choices := string_choices(option):
        plain["enum"] = choices
    inner = option if next(room, 0) and depth < _MAX_DEPTH else {}
    if kind == "array":
        plain["items"] = _plain(inner.get("items"), root, depth + 1, room)
    elif kind == "object":
        properties = keyword(inner, "properties", dict)
        plain["properties"] = {key: _plain(each, root, depth + 1, room) for key, each in properties.items()}
        plain["required"] = [key for key in properties if key in keyword(inner, "required", list)]
        plain |= {"additionalProperties": {"type": "string"}} if depth else {}
    return plain


class Signature(NamedTuple):
    """A tool's parameters, each with the options for its type, and the names of the required ones."""

    parameters: dict[str, list[Schema]]
    required: frozenset[str]
    others: list[Schema]  # These are the options for a parameter that is not listed, if any is allowed.

    @classmethod
    def of(cls, root: Schema) -> "Signature":
        """Reads a tool's schema.

        A union of objects has the parameters of all its members, and requires those that every member does.
        """
        always = [root, *(options_of(part, root)[0] for part in keyword(root, "allOf", list)[:_MAX_OPTIONS])]
        options = options_of(root, root)
        properties = {
            key: each
            for part in (*always, *options)
            for key, each in keyword(part, "properties", dict).items()
        }
        lists = [
            {key for key in keyword(part, "required", list) if isinstance(key, str)}
            for part in (*always, *options)
        ]
        required = frozenset(set.intersection(*lists[len(always) :]).union(*lists[: len(always)]))
        keys = [*properties, *sorted(required - properties.keys())]
        others = root.get("additionalProperties", not properties and "properties" not in root)
        return cls(
            {key: options_of(properties.get(key), root) for key in keys},
            required,
            options_of(others, root) if others or others == {} else [],
        )
