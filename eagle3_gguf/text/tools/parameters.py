"""The grammar and the parser for arguments that are written one by one, and not as a JSON object."""

from functools import cache

from eagle3_gguf.text.answer_reader import AnswerReader, Reading
from eagle3_gguf.text.grammars.rules import Rules
from eagle3_gguf.text.grammars.schema import Schema
from eagle3_gguf.text.patterns import SPACE, any_of, exact, loose
from eagle3_gguf.text.tools.bare_values import add_value, read_value
from eagle3_gguf.text.tools.literals import GEMMA, PYTHON, to_json
from eagle3_gguf.text.tools.signature import Signature
from eagle3_gguf.text.tools.syntax import ParameterSyntax

_NOTATIONS = {"python literals": PYTHON, "gemma literals": GEMMA}
_UNLISTED_KEY = r"[0-9A-Za-z_\x2d\x2e]{1,64}"
_MAX_ORDERED = 6  # The grammar lists every order of up to this many parameters.


def _key_pattern(syntax: ParameterSyntax, key: str) -> str:
    """Returns a pattern for the markup before a value. The white space at its end is not the value's."""
    if syntax.values == "gemma literals":  # The model quotes a key such as -i, though its template does not.
        key = any_of(quote + key + quote for quote in map(exact, ("", '"', "'", *GEMMA.quotes)))
    return SPACE + loose(syntax.key, key=key) + exact(syntax.key[len(syntax.key.rstrip()) :])


def _in_any_order(
    rules: Rules, required: list[str], optional: list[str], separator: str, *, few: bool
) -> str:
    """Returns an expression for the parameters in any order, since models do not always keep the schema's.

    Unless they are `few`, the required ones keep their order, and the rest may go anywhere.
    """
    if not few:
        other = rules.either(*optional) if optional else ""
        before, after = (f"({other} {separator})*", f"({separator} {other})*") if other else ("", "")
        if not required:
            return f"({other} {after})?"
        return f"{before} " + f" {separator} ".join(f"{each} {after}" for each in required)

    @cache
    def rest(left: frozenset[str]) -> str:
        def after(each: str) -> str:
            others = left - {each}
            return f"({separator} {rest(others)}){'?' * others.isdisjoint(required)}" if others else ""

        return rules.either(*(f"{each} {after(each)}" for each in sorted(left)))

    return rest(frozenset(required + optional)) + "?" * (not required) if required or optional else ""


def add_parameters(rules: Rules, syntax: ParameterSyntax, root: Schema) -> str:
    """Returns an expression for the arguments of a tool whose parameters have the schema `root`."""

    def parameter(key: str, options: list[Schema]) -> str:
        if notation := _NOTATIONS.get(syntax.values):
            value = notation.value(rules, options)
        else:
            end = key.join(map(exact, syntax.closing.split("$key")))
            value = add_value(rules, syntax, f"/{end}/", options, root)
        return rules.rule(f"/{_key_pattern(syntax, key)}/ {value}")

    signature = Signature.of(root)
    listed = {key: parameter(exact(key), options) for key, options in signature.parameters.items()}
    required = [rule for key, rule in listed.items() if key in signature.required]
    optional = [rule for key, rule in listed.items() if key not in signature.required]
    if signature.others:
        optional.append(parameter(_UNLISTED_KEY, signature.others))
    separator = f"/{SPACE}{loose(syntax.separator)}/" if syntax.separator else ""
    few = len(listed) <= _MAX_ORDERED and not signature.others
    return _in_any_order(rules, required, optional, separator, few=few)


def read_parameters(answer: AnswerReader, syntax: ParameterSyntax, root: Schema, end: str) -> Reading[bool]:
    """Parses arguments into a JSON object that lacks its last brace, and stops before the pattern `end`.

    Returns False if the answer ends within an argument.
    """
    signature, comma = Signature.of(root), ""
    keys = any_of([*map(exact, signature.parameters), _UNLISTED_KEY])
    key = rf"\s*(?:{loose(syntax.separator)})?{_key_pattern(syntax, f'(?P<key>{keys})')}"
    answer.arguments("{")
    while not (yield from answer.comes_next(end)):
        if not (found := (yield from answer.match(key, is_markup=True))):
            return False
        answer.arguments(f"{comma}{to_json(found['key'])}: ")
        if notation := _NOTATIONS.get(syntax.values):
            is_whole = yield from notation.read(answer, answer.arguments)
        else:
            options = signature.parameters.get(found["key"]) or signature.others or [{}]
            closing = syntax.closing.replace("$key", found["key"])
            is_whole = yield from read_value(answer, syntax, closing, options, root)
        if not is_whole:
            return False
        comma = ", "
    return True
