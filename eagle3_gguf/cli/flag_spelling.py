"""Reads llama.cpp's -hf in every command, and refuses the mistyped flags that the parser would let through.

The parser reads an unknown flag with one dash as a run of short ones: -hx as -h, and -mlock as -m lock.
"""

import re
from collections.abc import Mapping
from difflib import get_close_matches

_HUB_MODEL = ("-hf", "-hfr", "--hf-repo")
_HUB_DRAFT = ("-hfd", "--hf-repo-draft", "--spec-draft-hf")
_SPELLINGS = {"-m": ("-m", "--model", *_HUB_MODEL), "-md": ("-md", "--model-draft", *_HUB_DRAFT)}


class SpellingError(Exception):
    """A command line has a flag that its command does not take."""


def _is_mistyped(flag: str) -> bool:
    """Returns whether an unknown flag would be misread. A short flag may be joined to a number or a path."""
    is_a_word = re.fullmatch(r"-[a-zA-Z][\w-]+", flag) and not re.fullmatch(r"-\w-?\d+", flag)
    return bool(is_a_word) or flag.startswith("-h")


def _unknown_flag(flag: str, known: Mapping[str, bool]) -> SpellingError:
    close = [f"-{flag}"] if f"-{flag}" in known else get_close_matches(flag, [*known, "-hf"], 1, 0.7)
    return SpellingError(f"No such flag: {flag}." + (f" Did you mean {close[0]}?" if close else ""))


def respell(arguments: list[str], takes_value: Mapping[str, bool]) -> list[str]:
    """Returns the arguments with -hf as -m and -hfd as -md.

    In a command that has no -m, the value of -m or -hf becomes the positional argument. A command that
    declares -hf reads it itself. `takes_value` has an entry for each flag of the command.
    """
    kept: list[str] = []
    seen, rest = set(), arguments[::-1]
    while rest and rest[-1] != "--":
        flag, joined, value = (argument := rest.pop()).partition("=")
        seen.add(flag)
        if flag in takes_value:
            kept += [argument, rest.pop()] if takes_value[flag] and rest and not joined else [argument]
        elif flag in _SPELLINGS["-m"] or (flag in _HUB_DRAFT and "-md" in takes_value):
            if not (value := value if joined or not rest else rest.pop()):
                raise SpellingError(f"{flag} needs a model, such as org/name.")
            short = "-md" if flag in _HUB_DRAFT else "-m"
            kept += [short, value] if short in takes_value else [value]
        elif _is_mistyped(flag):
            raise _unknown_flag(flag, takes_value)
        else:
            kept.append(argument)
    for spellings in _SPELLINGS.values():
        used = [flag for flag in spellings if flag in seen]
        if len(used) > 1 and used[-1] not in takes_value:
            raise SpellingError(f"A model is given twice. Use {used[0]} or {used[-1]}.")
    return kept + rest[::-1]
