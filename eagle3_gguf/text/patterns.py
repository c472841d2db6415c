"""Turns sample markup into regular expressions that both the grammar and the streaming parser can use."""

import re
from collections.abc import Iterable
from functools import lru_cache
from itertools import takewhile

import regex

# A mark is a tag or a control token, such as <tool_call>, <|end|> or [TOOL_CALLS].
MARK = r"<[^<>\s$]+>|\[[A-Z_]+\]"
SPACE = r"[ \t\n]{0,4}"
_UNIT = re.compile(rf"{MARK}|\$(?:name|key|id)|\s+|\w+|.", re.DOTALL)
_ID = r"[0-9A-Za-z_\x2d]{1,40}"
_NEVER = "\uffff"


def units(markup: str) -> list[str]:
    """Splits markup into marks, placeholders, words, runs of white space and punctuation characters."""
    return _UNIT.findall(markup)


def shared_start(one: list[str], other: list[str]) -> list[str]:
    return [unit for unit, _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))]


def exact(text: str) -> str:
    """Returns a pattern for exactly `text`, with only those escapes that Python and llguidance share."""
    return "".join(each if each.isalnum() or not each.isascii() else f"\\x{ord(each):02x}" for each in text)


def any_of(patterns: Iterable[str]) -> str:
    return f"(?:{'|'.join(dict.fromkeys(patterns))})"


def _steps(markup: str, placeholders: dict[str, str]) -> list[str]:
    """Returns a pattern for each unit of `markup`, together with the white space that may come before it."""
    steps, space, previous = [], "", ""
    for unit in units(markup):
        if unit.isspace():
            space = unit
            continue
        if space and previous.isalnum() and unit.isalnum():
            gap = exact(space)
        elif space or (previous.endswith(">") and unit[0] in "<[{"):
            gap = rf"[ \t\n]{{0,{len(space) + 3}}}"
        else:
            gap = ""
        steps.append(gap + (placeholders.get(unit) or exact(unit)))
        space, previous = "", unit
    return steps


def loose(markup: str, *, name: str = "", key: str = "") -> str:
    """Returns a pattern for `markup` in which the amount of white space may vary, and is ignored at the end.

    `name` and `key` are the patterns for the placeholders `$name` and `$key`, and `$id` is any short word.
    """
    return "".join(_steps(markup, {"$name": name, "$key": key, "$id": _ID})) or exact(markup)


def loose_start(markup: str, *, name: str = "", unlike: str = "") -> str:
    """Returns a pattern like that of `loose`, for markup that may stop once it differs from `unlike`."""
    steps = _steps(markup, {"$name": name, "$id": _ID})
    least = len(shared_start(units(markup.lstrip()), units(unlike))) + 1
    return (
        "".join(steps[:least]) + "".join(f"(?:{step}" for step in steps[least:]) + ")?" * len(steps[least:])
    )


@lru_cache(maxsize=256)
def longest(pattern: str) -> "regex.Pattern[str]":
    """Compiles a pattern so that the longest alternative wins, as it does in a grammar."""
    return regex.compile(pattern, regex.POSIX | regex.DOTALL)


@lru_cache(maxsize=256)
def _unending(pattern: str) -> "regex.Pattern[str]":
    return regex.compile(f"(?:{pattern}){_NEVER}", regex.DOTALL)


def may_grow(pattern: str, text: str) -> bool:
    """Returns whether all of `text` is the start of a match, so that the next character must be awaited."""
    found = _unending(pattern).match(text, partial=True)
    return bool(found and found.partial)


def undecided_from(pattern: str, text: str) -> int:
    """Returns where the first match begins that could go on past the end of `text`, or else its length."""
    found = _unending(pattern).search(text, partial=True)
    while found and not found.partial:
        found = _unending(pattern).search(text, found.start() + 1, partial=True)
    return found.start() if found else len(text)
