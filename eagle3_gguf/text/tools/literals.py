"""The grammar and the parser for values that are written as Python's literals, or as Gemma 4's.

The grammar holds a value to its type and its listed choices. What an array or object holds is free.
"""

import codecs
import json
from dataclasses import dataclass
from typing import Any

from eagle3_gguf.text.answer_reader import AnswerReader, Reading, Sink
from eagle3_gguf.text.grammars.rules import Rules, literal
from eagle3_gguf.text.grammars.schema import Schema
from eagle3_gguf.text.patterns import any_of, exact
from eagle3_gguf.text.tools.signature import choices_of

_SPACE = r"[ \t\n]{0,20}"
_INTEGER = r"\x2d?(?:0|[1-9][0-9]{0,30})"
_NUMBER = rf"{_INTEGER}(?:\.[0-9]{{1,30}})?(?:[eE][\x2b\x2d]?[0-9]{{1,2}})?"
_WORDS = {"True": "true", "False": "false", "None": "null"}
WORD_PATTERNS = {"boolean": "true|false|True|False", "null": "null|None"}
_SCALARS = {"integer": _INTEGER, "number": _NUMBER, **WORD_PATTERNS}
_BARE_KEY = r"""[^\s:,{}\[\]<"'][^:,{}\[\]<]{0,200}"""
_HEX = "[0-9a-fA-F]"
_SURROGATE_PAIR = rf"\\u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}"
_ESCAPE = rf"{_SURROGATE_PAIR}|\\(?:x{_HEX}{{2}}|u{_HEX}{{4}}|U(?:000{_HEX}|0010){_HEX}{{4}}|.)"
_SHORT_ESCAPES = dict(zip("ntrbf\\'\"/", "\n\t\r\b\f\\'\"/", strict=True))


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def string_sink(sink: Sink) -> Sink:
    """Returns a sink that escapes text for the inside of a JSON string, and passes it on."""
    return lambda text: sink(to_json(text)[1:-1])


def _unescaped(escape: str) -> str:
    """Returns what an escape stands for. As in Python, an unknown one stands for itself."""
    if len(escape) == 2:
        return _SHORT_ESCAPES.get(escape[1], escape)
    return (
        codecs.decode(escape, "unicode_escape").encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    )


@dataclass(frozen=True)
class Notation:
    """A notation like JSON, with other quotes. One without backslash escapes also has bare keys."""

    quotes: tuple[str, ...]
    has_escapes: bool

    def _string(self, rules: Rules) -> str:
        if self.has_escapes:
            bodies = (rf"{quote}(?:[^{quote}\\]|\\(?s:.))*{quote}" for quote in map(exact, self.quotes))
            return rules.terminal(f"/{_SPACE}{any_of(bodies)}/")
        quote = exact(self.quotes[0])
        return rules.shortest(f"/{_SPACE}{quote}(?s:.*){quote}/")

    def _types(self, rules: Rules) -> dict[str, str]:
        """Adds a rule for each of JSON's types, and returns their names. The name under "" is for any."""
        value, string = rules.new_name(), self._string(rules)
        sign = {each: f"/{_SPACE}{exact(each)}/" for each in "[]{},:"}
        key = string if self.has_escapes else rules.either(string, f"/{_SPACE}{_BARE_KEY}/")
        pair = rules.rule(f"{key} {sign[':']} {value}")
        types = {kind: rules.terminal(f"/{_SPACE}(?:{pattern})/") for kind, pattern in _SCALARS.items()} | {
            "string": string,
            "array": rules.rule(f"{sign['[']} ({value} ({sign[',']} {value})*)? {sign[']']}"),
            "object": rules.rule(f"{sign['{']} ({pair} ({sign[',']} {pair})*)? {sign['}']}"),
        }
        return types | {"": rules.define(value, " | ".join(types.values()))}

    def value(self, rules: Rules, options: list[Schema]) -> str:
        """Adds a rule for a value that fits one of `options`, and returns its name."""
        types, alternatives = rules.once(self, self._types), []
        for option in options:
            choices = choices_of(option)
            if choices and all(isinstance(each, str) and to_json(each)[1:-1] == each for each in choices):
                quotes = [quote for quote in self.quotes if not any(quote in each for each in choices)]
                texts = [literal(quote + each + quote) for each in choices for quote in quotes]
                alternatives += texts or [types["string"]]
            elif choices and all(type(each) is int for each in choices):
                alternatives += [literal(str(each)) for each in choices]
            else:
                alternatives.append(types.get(str(option.get("type")), types[""]))
        return rules.either(*dict.fromkeys(alternatives))

    def _read_string(self, answer: AnswerReader, quote: str, sink: Sink) -> Reading[bool]:
        sink('"')
        stop = f"{exact(quote)}|{_ESCAPE}" if self.has_escapes else exact(quote)
        while (yield from answer.until_pattern(stop, string_sink(sink))):
            found = yield from answer.match(stop)
            if not found or found[0] == quote:
                sink('"')
                return True
            string_sink(sink)(_unescaped(found[0]))
        return False

    def read(self, answer: AnswerReader, sink: Sink) -> Reading[bool]:
        """Sends the value that comes next to `sink` as JSON. Returns whether it was complete."""
        brackets: list[str] = []
        signs, is_key = any_of(map(exact, (*self.quotes, *"[]{},:"))), False
        while True:
            word = _BARE_KEY if is_key else any_of(_SCALARS.values())
            if not (found := (yield from answer.match(rf"\s*(?:({signs})|({word}))", is_markup=True))):
                return False
            sign = found[1]
            if sign in self.quotes:
                if not (yield from self._read_string(answer, sign, sink)):
                    return False
            elif sign:
                sink(sign + " " * (sign in ",:"))
                brackets = [*brackets, sign] if sign in "[{" else brackets[:-1] if sign in "]}" else brackets
            else:
                sink(to_json(found[2].rstrip()) if is_key else _WORDS.get(found[2], found[2]))
            if not brackets:
                return True
            is_key = sign in ("{", ",") and brackets[-1] == "{"

    def as_json(self, text: str) -> str:
        """Translates a whole value into JSON. Returns "" if `text` is not one value."""
        answer = AnswerReader()
        answer.unread, answer.ended = text, True
        next(self.read(answer, answer.arguments), None)
        return "" if answer.unread.strip() else "".join(event.text for event in answer.events)


PYTHON = Notation(('"', "'"), has_escapes=True)
GEMMA = Notation(('<|"|>',), has_escapes=False)
