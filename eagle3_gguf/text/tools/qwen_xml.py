"""<tool_call><function=f><parameter=x>...</parameter></function></tool_call>, as Qwen3-Coder and Qwen3.5
write. A string stands as it is, and any other value as JSON."""

import json
from contextlib import suppress
from functools import cache, cached_property
from typing import Any, NamedTuple

from eagle3_convert.errors import Eagle3Error
from eagle3_gguf.text.answer_reader import AnswerReader, Reading
from eagle3_gguf.text.grammars.rules import GAP, Rules, literal
from eagle3_gguf.text.grammars.schema import MAX_PROPERTIES, Schema, add_schema
from eagle3_gguf.text.tools.call_format import TaggedFormat

_FUNCTION, _FUNCTION_END = "<function=", "</function>"
_PARAMETER, _PARAMETER_END = "<parameter=", "\n</parameter>\n"
_NAME_END = ">\n"
_MAX_DEPTH = 3  # of unions and references that are looked into
_MAX_OPTIONS = 16  # A larger union stands as JSON, even where it is a string.
_MAX_ORDERED = 6  # parameters whose every order is spelled out


def _of(schema: Any, key: str, kind: type) -> Any:
    """A keyword's value, or an empty one where it is missing or malformed."""
    value = schema.get(key) if isinstance(schema, dict) else None
    return value if isinstance(value, kind) else kind()


def _options(schema: Any, root: Schema, depth: int = 0) -> list[Schema]:
    """Schemas of one type each, one of which a value must fit."""
    if not isinstance(schema, dict):
        return [{"type": "string"}]
    if depth == _MAX_DEPTH:
        return [schema]
    *path, name = _of(schema, "$ref", str).split("/")
    members = _of(schema, "anyOf", list) or _of(schema, "oneOf", list)
    if len(path) == 2 and name in _of(root, path[1], dict):
        members = [root[path[1]][name]]
    elif len(_of(schema, "allOf", list)) == 1:
        members = schema["allOf"]
    members = members or [schema | {"type": kind} for kind in _of(schema, "type", list)]
    found = [option for member in members[: _MAX_OPTIONS + 1] for option in _options(member, root, depth + 1)]
    return found if 0 < len(found) <= _MAX_OPTIONS else [schema]


def _choices(option: Schema) -> list[Any]:
    return [option["const"]] if "const" in option else _of(option, "enum", list)


def _texts(option: Schema) -> list[str]:
    takes_text = option.get("type", "string") == "string"
    return [choice for choice in _choices(option) if isinstance(choice, str) and takes_text]


def _is_free_text(option: Schema) -> bool:
    is_structured = any(key in option for key in ("properties", "items", "$ref", "allOf", "anyOf", "oneOf"))
    return not _choices(option) and option.get("type", None if is_structured else "string") == "string"


def _is_always_text(option: Schema) -> bool:
    return option.get("type") == "string" or 0 < len(_texts(option)) == len(_choices(option))


def _standing_alone(schema: Schema, root: Schema) -> Schema:
    """A part of `root`, with whatever it refers to."""
    reference = '"$ref": "#'
    if reference not in json.dumps(schema):
        return schema
    moved: Schema = json.loads(
        json.dumps(schema | {"$defs": {"root": root}}).replace(reference, f"{reference}/$defs/root")
    )
    return moved


def _value(rules: Rules, options: list[Schema], root: Schema) -> str:
    end = literal(_PARAMETER_END)
    if (free := next(filter(_is_free_text, options), None)) is not None:
        most = free.get("maxLength") if len(options) == 1 else None
        length = f"{int(_of(free, 'minLength', int))},{int(most) if isinstance(most, int) else ''}"
        return rules.shortest(f"/(?s:.{{{length}}})/ {end}")
    values = [literal(text + _PARAMETER_END) for option in options for text in _texts(option)]
    others = [
        {"enum": [each for each in _choices(option) if not isinstance(each, str)]}
        if _texts(option)
        else option
        for option in options
        if not _is_always_text(option)
    ]
    if others:
        values.append(f"{add_schema(rules, _standing_alone({'anyOf': others}, root))} {end}")
    return rules.either(*values)


class _Signature(NamedTuple):
    parameters: dict[str, list[Schema]]
    required: frozenset[str]

    @classmethod
    def of(cls, root: Schema) -> "_Signature":
        """Of a union of objects, it takes the parameters of all and requires those that each does."""
        always = [root, *(_options(part, root)[0] for part in _of(root, "allOf", list)[:_MAX_OPTIONS])]
        options = _options(root, root)
        properties = {
            key: each for part in (*always, *options) for key, each in _of(part, "properties", dict).items()
        }
        lists = [
            {key for key in _of(part, "required", list) if isinstance(key, str)}
            for part in (*always, *options)
        ]
        required = frozenset(set.intersection(*lists[len(always) :]).union(*lists[: len(always)]))
        if len(keys := [*properties, *sorted(required - properties.keys())]) > MAX_PROPERTIES:
            raise Eagle3Error(f"A tool is over the limit of {MAX_PROPERTIES} parameters. Split it.")
        return cls({key: _options(properties.get(key), root) for key in keys}, required)


def _in_any_order(rules: Rules, parameters: dict[str, str], required: frozenset[str]) -> str:
    """Qwen does not always keep to the schema's. Among many, only the required ones keep their order."""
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
    sign = r"<tool_call>\s*<function=probe>\s*<parameter="

    @cached_property
    def _signatures(self) -> dict[str, _Signature]:
        return {name: _Signature.of(root) for name, root in self.tools.items()}

    def _call(self, rules: Rules, name: str) -> str:
        signature = self._signatures[name]
        parameters = {
            key: rules.rule(
                f"{literal(_PARAMETER + key + _NAME_END)} {_value(rules, options, self.tools[name])}"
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
    if all(map(_is_always_text, options)):
        answer.arguments('"')
        if (yield from answer.until(_PARAMETER_END, lambda text: answer.arguments(_json(text)[1:-1]))):
            answer.arguments('"')
        return
    text, _ = yield from answer.collect(_PARAMETER_END)
    answer.arguments(text if _stands_as_json(text, options) else _json(text))


_TYPES = {"null": type(None), "boolean": bool, "integer": int, "number": float, "array": list, "object": dict}


def _stands_as_json(text: str, options: list[Schema]) -> bool:
    if any(text in _texts(option) for option in options):
        return False
    if not any(map(_is_free_text, options)):
        return True
    with suppress(ValueError, RecursionError):
        _json(value := json.loads(text))
        kinds = [str(option.get("type")) for option in options]
        allowed = [_TYPES.get(kind) for kind in kinds] + [int] * ("number" in kinds)
        return type(value) in allowed or ("None" in kinds and not isinstance(value, str))
    return False
