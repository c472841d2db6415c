"""Translates llama.cpp's GBNF into llguidance's dialect of Lark.

Every character becomes a terminal of its own. llguidance's converter makes longer terminals, which match
greedily and so reject some text that the grammar allows.
"""

import re
from collections import defaultdict
from collections.abc import Iterator

from eagle3_convert.errors import Eagle3Error
from eagle3_gguf.text.grammars.rules import Rules, literal

MAX_GRAMMAR_CHARACTERS = 1 << 16
MAX_RULES = 1000
MAX_NESTING = 24

_TOKEN = re.compile(
    r"""(?P<space>\s+|\#[^\r\n]*)
      | (?P<definition>[\w-]+)[ \t]*::=
      | (?P<name>[\w-]+)
      | "(?P<text>(?:[^"\\]|\\.)*)"
      | \[(?P<set>(?:[^\]\\]|\\.)*)\]
      | (?P<repeat>[*+?]|\{\s*\d{1,9}\s*(?:,\s*\d{0,9}\s*)?\})
      | (?P<symbol>[().|])
      | (?P<other>.)""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|."
_RANGE = re.compile(f"({_CHARACTER})(?:-({_CHARACTER}))?", re.DOTALL)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", **{character: character for character in '\\"[]-'}}


def _refuse(problem: str) -> Eagle3Error:
    return Eagle3Error(f"The grammar {problem}. Give GBNF, as llama.cpp's grammars/README.md describes it.")


def _unescape(spelling: str) -> str:
    """Returns the character that `spelling`, a character or a backslash escape, stands for."""
    if len(spelling) == 1:
        return spelling
    if spelling[1:] in _ESCAPES:
        return _ESCAPES[spelling[1:]]
    if len(spelling) > 2 and (code := int(spelling[2:], 16)) <= 0x10FFFF and not 0xD800 <= code <= 0xDFFF:
        return chr(code)
    raise _refuse(f"has the unknown escape {spelling}")


def _string_literal(body: str) -> str:
    """Translates what stands between a pair of quotes."""
    characters = [literal(_unescape(each)) for each in re.findall(_CHARACTER, body, re.DOTALL)]
    return "(" + (" ".join(characters) or '""') + ")"


def _character_class(body: str) -> str:
    """Translates what stands between a pair of square brackets."""
    if body == "^":
        return "/(?s:.)/"
    ranges = [
        "-".join(f"\\x{{{ord(_unescape(end)):x}}}" for end in ends if end)
        for ends in _RANGE.findall(body.removeprefix("^"))
    ]
    return f"/[{'^' * body.startswith('^')}{''.join(ranges)}]/"


def _definitions(source: str) -> Iterator[tuple[str, list[re.Match[str]]]]:
    """Yields the name of each rule, and the tokens of its right-hand side."""
    tokens = [token for token in _TOKEN.finditer(source) if token.lastgroup != "space"]
    starts = [index for index, token in enumerate(tokens) if token.lastgroup == "definition"]
    if not starts or starts[0]:
        raise _refuse('does not start with a rule, such as root ::= "yes" | "no"')
    for start, end in zip(starts, [*starts[1:], len(tokens)], strict=True):
        yield tokens[start]["definition"], tokens[start + 1 : end]


def _expression(name: str, tokens: list[re.Match[str]], names: dict[str, str], rules: Rules) -> str:
    """Translates the right-hand side of the rule `name`. `names` maps GBNF's rule names to ours."""
    groups: list[list[str]] = [[]]  # Each open parenthesis adds a list to this stack.
    for token in tokens:
        kind, items = token.lastgroup, groups[-1]
        if kind == "name":
            items.append(names[token[0]])
        elif kind in ("text", "set"):
            items.append((_string_literal if kind == "text" else _character_class)(token[kind]))
        elif kind == "repeat" and items and items[-1] != "|":
            items[-1] = rules.rule(items[-1] + "".join(token[0].split()))
        elif token[0] in (".", "|"):
            items.append("|" if token[0] == "|" else _character_class("^"))
        elif token[0] == "(":
            if len(groups) > MAX_NESTING:
                raise _refuse(f"nests over {MAX_NESTING} levels in {name}")
            groups.append([])
        elif token[0] == ")" and len(groups) > 1:
            groups[-2].append(f"({' '.join(items)})")
            groups.pop()
        elif token[0] in "<!":
            raise _refuse(f"names a token in {name}, which is not supported; spell its text instead")
        else:
            raise _refuse(f"has a stray {token[0]} in {name}")
    if len(groups) > 1:
        raise _refuse(f"lacks a ) in {name}")
    return " ".join(groups[0]) or '""'


def add_gbnf(rules: Rules, source: str) -> str:
    """Adds a GBNF grammar to `rules`, and returns the name of its root rule."""
    definitions = dict(_definitions(source)) if len(source) <= MAX_GRAMMAR_CHARACTERS else None
    if definitions is None or len(definitions) + _count_repetitions(definitions) > MAX_RULES:
        raise Eagle3Error(
            f"The grammar is over the limit of {MAX_GRAMMAR_CHARACTERS} characters, or of {MAX_RULES} rules "
            "and repetitions. Simplify it."
        )
    names: dict[str, str] = defaultdict(rules.new_name)
    root = names["root"]
    for name, tokens in definitions.items():
        rules.define(names[name], _expression(name, tokens, names, rules))
    if missing := [name for name in names if name not in definitions]:
        raise _refuse(f"has no rule named {missing[0]}")
    return root


def _count_repetitions(definitions: dict[str, list[re.Match[str]]]) -> int:
    return sum(token.lastgroup == "repeat" for tokens in definitions.values() for token in tokens)
