"""Removes the parts of a JSON schema that llguidance cannot compile, so that the rest is still enforced."""

import json
from functools import lru_cache
from typing import Any

import llguidance

from eagle3_convert.errors import Eagle3Error
from eagle3_gguf.process.deep_stack import call_on_deep_stack
from eagle3_gguf.text.grammars.rules import Rules
from eagle3_gguf.text.grammars.schema import (
    MAX_PROPERTIES,
    MAX_SCHEMA_CHARACTERS,
    Schema,
    add_schema,
    subschemas,
)

# llguidance numbers a grammar's symbols with 16 bits, and needs several for each part of a schema.
MAX_ENFORCED_PARTS = 4000

_ANY_OBJECT = {"type": "object"}
_LIMITS = (
    *("pattern", "format", "minLength", "maxLength"),
    *("minItems", "maxItems", "minProperties", "maxProperties"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
)
_SHAPES: dict[str, Any] = {
    **dict.fromkeys(("required", "enum", "allOf", "anyOf", "oneOf", "prefixItems"), list),
    **dict.fromkeys(("properties", "patternProperties", "$defs", "definitions"), dict),
    **dict.fromkeys(("items", "additionalProperties"), dict | bool),
}


def _compiles(schema: Schema) -> bool:
    rules = Rules()
    try:
        grammar = rules.grammar(add_schema(rules, schema))
    except Eagle3Error:
        return False
    return not llguidance.LLMatcher.validate_grammar(llguidance.LLMatcher.grammar_from_lark(grammar))


@lru_cache(maxsize=1024)
def _small_part_compiles(text: str) -> bool:
    return _compiles(json.loads(text))


@lru_cache(maxsize=256)
def compiles(text: str) -> bool:
    """Returns whether llguidance can make a grammar of the schema whose JSON is `text`."""
    return call_on_deep_stack(lambda: _compiles(json.loads(text)))


def _fails(part: Schema, *keys: str) -> bool:
    return not _small_part_compiles(json.dumps({key: part[key] for key in keys if key in part}))


def _drop_unsupported(part: Schema) -> None:
    """Removes the keywords of one schema that are malformed, and the limits that no grammar can express."""
    for key, shape in _SHAPES.items():
        if key in part and not isinstance(part[key], shape):
            del part[key]
    for key in _LIMITS:
        if key in part and _fails(part, "type", key):
            del part[key]


def _drop_impossible(part: Schema) -> None:
    """Removes a type that does not exist, and limits that contradict each other."""
    if _fails(part, "type"):
        del part["type"]
    if _fails(part, "type", *_LIMITS):
        for key in _LIMITS:
            part.pop(key, None)


def enforceable(schema: Schema) -> Schema:
    """Returns a response format's schema without the keywords that cannot be compiled.

    A schema that no value can fit stays as it is, so that its author is told.
    """

    def loosened() -> Schema:
        copy: Schema = json.loads(text := json.dumps(schema))
        for part in subschemas(copy) if len(text) <= MAX_SCHEMA_CHARACTERS else ():
            _drop_unsupported(part)
        return copy

    return call_on_deep_stack(loosened)


def _outline(schema: Schema) -> Schema:
    """Returns a schema that asks only for an object with the required properties."""
    required = schema.get("required")
    names = [each for each in required if isinstance(each, str)] if isinstance(required, list) else []
    return _ANY_OBJECT | {"required": names[:MAX_PROPERTIES]}


@lru_cache(maxsize=256)
def _enforceable_parameters(text: str) -> Schema:
    """Loosens a tool's schema until it compiles: first its keywords, then its properties, then all of it."""
    schema: Schema = json.loads(text)
    schema.pop("$schema", None)
    for part in subschemas(schema):
        # A faulty optional property does not fail the whole schema, so every part is checked.
        _drop_unsupported(part)
        _drop_impossible(part)
    if not _compiles(schema) and len(properties := schema.get("properties", {})) <= MAX_PROPERTIES:
        shared = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
        for key, each in properties.items():
            alone = {"properties": {key: each}, "required": [key]}
            properties[key] = each if _compiles(alone | shared) else {}
    return schema if _compiles(schema) else _outline(schema)


def enforceable_tools(tools: dict[str, Schema]) -> dict[str, Schema]:
    """Returns a schema that compiles for each tool, and loosens the largest ones if all would be too many."""
    sizes = {name: sum(1 for _ in subschemas(schema)) for name, schema in tools.items()}
    room, outlined = MAX_ENFORCED_PARTS, set()
    for name in sorted(sizes, key=sizes.__getitem__):
        if (room := room - sizes[name]) < 0:
            outlined.add(name)
    return call_on_deep_stack(
        lambda: {
            name: _ANY_OBJECT if name in outlined else _enforceable_parameters(json.dumps(schema))
            for name, schema in tools.items()
        }
    )
