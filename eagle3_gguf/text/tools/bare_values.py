"""The grammar and the parser for values that stand between tags, where a string has no quotes.

Only a parameter's schema tells the string 12 from the number, so both need each parameter's type.
"""

import json
import re
from contextlib import suppress
from typing import Any

from eagle3_gguf.text.answer_reader import AnswerReader, Reading
from eagle3_gguf.text.grammars.loosening import compiles
from eagle3_gguf.text.grammars.rules import Rules, literal
from eagle3_gguf.text.grammars.schema import Schema, add_schema
from eagle3_gguf.text.patterns import exact
from eagle3_gguf.text.tools.literals import PYTHON, WORD_PATTERNS, string_sink, to_json
from eagle3_gguf.text.tools.signature import (
    choices_of,
    is_always_text,
    is_free_text,
    keyword,
    options_of,
    self_contained,
    string_choices,
)
from eagle3_gguf.text.tools.syntax import CDATA, CDATA_END, ParameterSyntax

_TYPES = {"null": type(None), "boolean": bool, "integer": int, "number": float, "array": list, "object": dict}
_SCALAR_TYPES = ("null", "boolean", "integer", "number", "string")
_MAX_ELEMENT_DEPTH = 32


def add_value(rules: Rules, syntax: ParameterSyntax, end: str, options: list[Schema], root: Schema) -> str:
    """Adds a rule for a value and for the expression `end`, which closes it. Returns the rule's name."""
    if (free := next(filter(is_free_text, options), None)) is not None:
        most = free.get("maxLength") if len(options) == 1 else None
        length = f"{int(keyword(free, 'minLength', int))},{int(most) if isinstance(most, int) else ''}"
        return rules.shortest(f"/(?s:.{{{length}}})/ {end}")
    values = [rules.terminal(f"{literal(text)} {end}") for each in options for text in string_choices(each)]
    others = [
        {"enum": [each for each in choices_of(option) if not isinstance(each, str)]}
        if string_choices(option)
        else option
        for option in options
        if not is_always_text(option)
    ]
    if syntax.values == "xml" and any(each.get("type") not in _SCALAR_TYPES for each in others):
        return rules.shortest(f"/(?s:.*)/ {end}")
    if others and syntax.values == "python":
        values.append(f"{PYTHON.value(rules, others)} {end}")
    elif others:
        # An optional parameter that no value fits compiles within its object, but not alone.
        alone = self_contained({"anyOf": others}, root)
        values.append(f"{add_schema(rules, alone if compiles(json.dumps(alone)) else {})} {end}")
        # Many templates print True, False and None as Python does, so their models write that too.
        kinds = {str(each.get("type")) for each in others if not choices_of(each)}
        values += [f"/{WORD_PATTERNS[kind]}/ {end}" for kind in sorted(kinds & WORD_PATTERNS.keys())]
    return rules.either(*values)


def _refuse_constant(name: str) -> None:
    raise ValueError(name)


def _as_json(text: str, options: list[Schema]) -> str:
    """Returns a value's text as JSON. It is a string unless it spells a value of another allowed type."""
    if not any(text in string_choices(option) for option in options):
        kinds = [str(option.get("type")) for option in options]
        allowed = [_TYPES.get(kind) for kind in kinds] + [int] * ("number" in kinds)
        for translate in (str.strip, PYTHON.as_json):
            with suppress(ValueError, RecursionError):
                value = json.loads(spelled := translate(text), parse_constant=_refuse_constant)
                is_allowed = type(value) in allowed or ("None" in kinds and not isinstance(value, str))
                if is_allowed or not any(map(is_free_text, options)):
                    return spelled
    return to_json(text)


def _from_elements(text: str, prefix: str, options: list[Schema], root: Schema, depth: int = 0) -> Any:
    """Returns the value of nested XML elements, whose tags each follow `prefix`. An array's are <item>."""
    mark, kinds = re.escape(prefix), [option.get("type") for option in options]
    children, level, start = [], 0, 0
    for tag in re.finditer(rf"{mark}<(/?)([^<>]*)>", text if depth < _MAX_ELEMENT_DEPTH else ""):
        level += -1 if tag[1] else 1
        if tag[1] and not level:
            children.append((tag[2], text[start : tag.start()]))
        elif not tag[1] and level == 1:
            start = tag.end()
    if not children:
        if not text.strip() and "string" not in kinds and {"array", "object"} & set(map(str, kinds)):
            return [] if "array" in kinds else {}
        return json.loads(_as_json(text, options))

    def child(inner: str, schemas: list[Any]) -> Any:
        schema = next(filter(None, schemas), None)
        return _from_elements(inner, prefix, options_of(schema, root), root, depth + 1)

    if "array" in kinds or ("object" not in kinds and all(key == "item" for key, _ in children)):
        return [child(inner, [each.get("items") for each in options]) for _, inner in children]
    return {
        key: child(inner, [keyword(each, "properties", dict).get(key) for each in options])
        for key, inner in children
    }


def read_value(
    answer: AnswerReader, syntax: ParameterSyntax, end: str, options: list[Schema], root: Schema
) -> Reading[bool]:
    """Parses a value up to the text `end` into JSON, and returns whether it was complete.

    A string streams, and a value of any other type comes whole.
    """
    in_cdata = syntax.has_cdata and (yield from answer.match(exact(CDATA)))
    if in_cdata or all(map(is_always_text, options)):
        end = CDATA_END + end if in_cdata else end
        answer.arguments('"')
        if is_whole := (yield from answer.until(end, string_sink(answer.arguments))):
            answer.arguments('"')
        return is_whole
    text, is_whole = yield from answer.collect(end)
    if is_whole and syntax.values == "xml":
        answer.arguments(to_json(_from_elements(text, end.partition("</")[0], options, root)))
    elif is_whole:
        answer.arguments(_as_json(text, options))
    return is_whole
