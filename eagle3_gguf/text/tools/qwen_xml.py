"""The tool-call format of Qwen3-Coder and Qwen3.5.

A string parameter is written bare and any other value as JSON, so both the grammar and the parser need each
parameter's type from its schema.
"""

import json
from contextlib import suppress
from functools import cache, cached_property
from typing import Any, NamedTuple

from eagle3_convert.errors import Eagle3Error
from eagle3_gguf.text.answer_reader import AnswerReader, Reading
from eagle3_gguf.text.grammars.rules import GAP, Rules, literal
from eagle3_gguf.text.grammars.schema import MAX_PROPERTIES, Schema, add_schema
from eagle3_gguf.text.tools.call_format import OPENING, TaggedFormat

_FUNCTION, _FUNCTION_END = "<function=", "</function>"
_PARAMETER, _PARAMETER_END = "<parameter=", "\n</parameter>\n"
_NAME_END = ">\n"
_MAX_DEPTH = 3  # Unions and references are expanded to this depth.
_MAX_OPTIONS = 16  # The value of a larger union is written as JSON, even if it is a string.
_MAX_ORDERED = 6  # The grammar lists every order of up to this many parameters.


def _keyword(schema: Any, key: str, kind: type) -> Any:
    """Returns a keyword's value, or an empty `kind` if it is missing or has another type."""
    value = schema.get(key) if isinstance(schema, dict) else None
    return value if isinstance(value, kind) else kind()


def _options(schema: Any, root: Schema, depth: int = 0) -> list[Schema]:
    """Expands unions and references into schemas of one type each. A value must fit one of them."""
    if not isinstance(schema, dict):
        return [{"type": "string"}]
    if depth == _MAX_DEPTH:
        return [schema]
    *path, name = _keyword(schema, "$ref", str).split("/")
    members = _keyword(schema, "anyOf", list) or _keyword(schema, "oneOf", list)
    if len(path) == 2 and name in _keyword(root, path[1], dict):
        members = [root[path[1]][name]]
    elif len(_keyword(schema, "allOf", list)) == 1:
        members = schema["allOf"]
    members = members or [schema | {"type": kind} for kind in _keyword(schema, "type", list)]
    found = [option for member in members[: _MAX_OPTIONS + 1] for option in _options(member, root, depth + 1)]
    return found if 0 < len(found) <= _MAX_OPTIONS else [schema]


def _choices(option: Schema) -> list[Any]:
    """Returns the values that `const` or `enum` lists, if either is there."""
    return [option["const"]] if "const" in option else _keyword(option, "enum", list)


def _string_choices(option: Schema) -> list[str]:
    takes_text = option.get("type", "string") == "string"
    return [choice for choice in _choices(option) if isinstance(choice, str) and takes_text]


def _is_free_text(option: Schema) -> bool:
    """Returns whether the option is a string that is not limited to listed choices."""
    is_structured = any(key in option for key in ("properties", "items", "$ref", "allOf", "anyOf", "oneOf"))
    return not _choices(option) and option.get("type", None if is_structured else "string") == "string"


def _is_always_text(option: Schema) -> bool:
    """Returns whether every value that fits the option is a string."""
    return option.get("type") == "string" or 0 < len(_string_choices(option)) == len(_choices(option))


def _self_contained(schema: Schema, root: Schema) -> Schema:
    """Returns a part of `root` as a schema of its own, in which references still resolve."""
    reference = '"$ref": "#'
    if reference not in json.dumps(schema):
        return schema
    moved: Schema = json.loads(
        json.dumps(schema | {"$defs": {"root": root}}).replace(reference, f"{reference}/$defs/root")
    )
    return moved


def _value_rule(rules: Rules, options: list[Schema], root: Schema) -> str:
    """Adds a rule for a parameter's value and closing tag, and returns its name."""
    end = literal(_PARAMETER_END)
    if (free := next(filter(_is_free_text, options), None)) is not None:
        most = free.get("maxLength") if len(options) == 1 else None
        length = f"{int(_keyword(free, 'minLength', int))},{int(most) if isinstance(most, int) else ''}"
        return rules.shortest(f"/(?s:.{{{length}}})/ {end}")
    values = [literal(text + _PARAMETER_END) for option in options for text in _string_choices(option)]
    others = [
        {"enum": [each for each in _choices(option) if not isinstance(each, str)]}
        if _string_choices(option)
        else option
        for option in options
        if not _is_always_text(option)
    ]
    if others:
        values.append(f"{add_schema(rules, _self_contained({'anyOf': others}, root))} {end}")
    return rules.either(*values)


class _Signature(NamedTuple):
    """A tool's parameters, each with the options for its type, and the names of the required ones."""

    parameters: dict[str, list[Schema]]
    required: frozenset[str]

    @classmethod
    def of(cls, root: Schema) -> "_Signature":
        """Reads a tool's schema.

        A union of objects has the parameters of all its members, and requires those that every member does.
        """
        always = [root, *(_options(part, root)[0] for part in _keyword(root, "allOf", list)[:_MAX_OPTIONS])]
        options = _options(root, root)
        properties = {
            key: each
            for part in (*always, *options)
            for key, each in _keyword(part, "properties", dict).items()
        }
        lists = [
            {key for key in _keyword(part, "required", list) if isinstance(key, str)}
            for part in (*always, *options)
        ]
        required = frozenset(set.intersection(*lists[len(always) :]).union(*lists[: len(always)]))
        if len(keys := [*properties, *sorted(required - properties.keys())]) > MAX_PROPERTIES:
            raise Eagle3Error(f"A tool is over the limit of {MAX_PROPERTIES} parameters. Split it.")
        return cls({key: _options(properties.get(key), root) for key in keys}, required)


def _in_any_order(rules: Rules, parameters: dict[str, str], required: frozenset[str]) -> str:
    """Returns an expression for the parameters in any order, since Qwen does not always keep the schema's.

    With more than `_MAX_ORDERED` parameters, the required ones keep their order and the rest may go anywhere.
    """
    end = literal(_FUNCTION_END)
    if len(parameters) > _MAX_ORDERED:
        optional = [rule for key, rule in parameters.items() if key not in required]
        gap = f" {rules.either(*optional)}* " if optional else " "
        return gap.join(["", *(rule for key, rule in parameters.items() if key in required), end])

    @cache
    def rest(left: frozenset[str]) -> str:
        steps = [f"{parameters[key]} {rest(left - {key})}" for key in sorted(left)]
        return rules.either(*steps, *([] if left & required else [end]))

    return rest(frozenset(parameters))


class QwenXml(TaggedFormat):
    """A call is `<tool_call><function=f><parameter=x>...</parameter></function></tool_call>`."""

    sign = r"<tool_call>\s*<function=probe>\s*<parameter="
    ends_reasoning = OPENING

    @cached_property
    def _signatures(self) -> dict[str, _Signature]:
        return {name: _Signature.of(root) for name, root in self.tools.items()}

    def _call(self, rules: Rules, name: str) -> str:
        signature = self._signatures[name]
        parameters = {
            key: rules.rule(
                f"{literal(_PARAMETER + key + _NAME_END)} {_value_rule(rules, options, self.tools[name])}"
            )
            for key, options in signature.parameters.items()
        }
        head = rules.terminal(f"{GAP} {literal(_FUNCTION + name + _NAME_END)}")
        return f"{head} {_in_any_order(rules, parameters, signature.required)}"

    def _read_call(self, answer: AnswerReader) -> Reading[None]:
        if not (name := (yield from self._read_name(answer, _FUNCTION, _NAME_END))):
            return
        answer.arguments("{")
        parameters, separator = self._signatures[name].parameters, ""
        while (tag := (yield from answer.opens_with(_PARAMETER, _FUNCTION_END))) == _PARAMETER:
            key, is_whole = yield from answer.collect(_NAME_END)
            if is_whole:
                answer.arguments(f"{separator}{_json(key)}: ")
                yield from _read_value(answer, parameters.get(key, []))
                separator = ", "
        if tag:
            answer.arguments("}")


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def _read_value(answer: AnswerReader, options: list[Schema]) -> Reading[None]:
    """Parses a parameter's value into JSON. A string streams, and a value of any other type comes whole."""
    if all(map(_is_always_text, options)):
        answer.arguments('"')
        if (yield from answer.until(_PARAMETER_END, lambda text: answer.arguments(_json(text)[1:-1]))):
            answer.arguments('"')
        return
    text, _ = yield from answer.collect(_PARAMETER_END)
    answer.arguments(text if _is_written_as_json(text, options) else _json(text))


_TYPES = {"null": type(None), "boolean": bool, "integer": int, "number": float, "array": list, "object": dict}


def _is_written_as_json(text: str, options: list[Schema]) -> bool:
    """Returns whether a parameter's text is a JSON value, as opposed to a bare string."""
    if any(text in _string_choices(option) for option in options):
        return False
    if not any(map(_is_free_text, options)):
        return True
    with suppress(ValueError, RecursionError):
        _json(value := json.loads(text))
        kinds = [str(option.get("type")) for option in options]
        allowed = [_TYPES.get(kind) for kind in kinds] + [int] * ("number" in kinds)
        return type(value) in allowed or ("None" in kinds and not isinstance(value, str))
    return False
