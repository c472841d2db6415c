"""Removes the parts of a JSON schema that llguidance cannot compile, so that the rest is still enforced."""

import json
from functools import lru_cache
from typing import Any

import llguidance

from eagle3_convert.errors import Eagle3Error
from eagle3_gguf.process.deep_stack import call_on_deep_stack
from eagle3_gguf.text.grammars.rules import Rules
from eagle3_gguf.text.grammars.schema import MAX_PROPERTIES, Schema, add_schema, subschemas

# llguidance numbers a grammar's symbols with 16 bits, and needs several for each part of a schema.
MAX_ENFORCED_PARTS = 4000

_ANY_OBJECT = {"type": "object"}
_LIMITS = (
    *(
        "pattern",
        "format",
        "minLength",
        "maxLength",
        "minItems",
        "maxItems",
        "minProperties",
        "maxProperties",
    ),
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


def _drop_faulty_keywords(part: Schema) -> None:
    """Removes the keywords of one schema that are malformed, or that fail alone or together."""

    def fails(*keys: str) -> bool:
        return not _small_part_compiles(json.dumps({key: part[key] for key in keys if key in part}))

    for key, shape in _SHAPES.items():
        if key in part and not isinstance(part[key], shape):
            del part[key]
    for key in ("type", *_LIMITS):
        if key in part and fails("type", key):
            del part[key]
    if fails("type", *_LIMITS):
        for key in _LIMITS:
            part.pop(key, None)


def _without_faulty_keywords(schema: Schema) -> Schema:
    copy: Schema = json.loads(json.dumps(schema))
    for part in subschemas(copy):
        _drop_faulty_keywords(part)
    return copy


def enforceable(schema: Schema) -> Schema:
    """Returns `schema` without the keywords that cannot be compiled. It may still be faulty as a whole."""
    return call_on_deep_stack(lambda: schema if _compiles(schema) else _without_faulty_keywords(schema))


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
        _drop_faulty_keywords(part)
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
