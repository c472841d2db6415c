"""The base of every command, which reads flags as llama.cpp spells them.

An on/off flag may be given without a value, as older releases of llama.cpp allowed.
"""

from itertools import pairwise
from typing import Any

from typer.core import TyperCommand

from eagle3_gguf.cli.flag_spelling import SpellingError, respell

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
    """A command that reads a switch with no value as on, anywhere before a `--`.

    It also takes -hf, and refuses a mistyped flag.
    """

    def takes_value(self, ctx: Any) -> dict[str, bool]:
        """Returns, for each of the command's flags, whether a value follows it."""
        return {
            flag: not getattr(parameter, "is_flag", False)
            for parameter in self.get_params(ctx)
            for flag in (*parameter.opts, *parameter.secondary_opts)
            if flag.startswith("-")
        }

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        try:
            args = respell(complete_switches(args[:end]) + args[end:], self.takes_value(ctx))
        except SpellingError as error:
            ctx.fail(str(error))
        ctx.allow_extra_args = True  # They are refused here, with a remedy.
        if extra := super().parse_args(ctx, args):
            remedy = "Put text that has spaces in quotes"
            remedy += ", and a model after -m" if "-m" in self.takes_value(ctx) else ""
            ctx.fail(f"Got unexpected extra arguments ({' '.join(extra)}). {remedy}.")
        return extra
