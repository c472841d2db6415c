"""Lets llama.cpp's on/off flags be given without a value, as its older releases allowed."""

from itertools import pairwise
from typing import Any

from typer.core import TyperCommand

_SWITCHES = ("-fa", "--flash-attn", "-fit", "--fit")


def complete_switches(arguments: list[str]) -> list[str]:
    """Returns the arguments with "on" inserted after each switch, such as -fa, that has no value."""
    return [
        word
        for argument, following in pairwise([*arguments, "--"])
        for word in ([argument, "on"] if argument in _SWITCHES and _is_flag(following) else [argument])
    ]


def _is_flag(argument: str) -> bool:
    # -1 is a switch's value, and means auto.
    return argument.startswith("-") and argument != "-1"


class CommandWithSwitches(TyperCommand):
    """A command that reads a switch with no value as on, anywhere before a `--`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        return super().parse_args(ctx, complete_switches(args[:end]) + args[end:])
