"""Lets a command take a dataclass of flags as one parameter, so that commands can share their flags."""

import functools
from collections.abc import Callable
from dataclasses import is_dataclass
from inspect import Parameter, Signature, signature
from typing import Any

from eagle3_gguf.cli.released_order import RELEASED_ORDER


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces each parameter whose type is a dataclass with that dataclass's fields.

    Typer sees a flag for each field, and `command` receives the dataclasses, filled in.
    """
    groups: dict[str, Any] = {}
    flags: list[Parameter] = []
    for name, parameter in signature(command).parameters.items():
        if is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            flags += signature(groups[name]).parameters.values()
        else:
            flags.append(parameter)
    expanded = _signature_of(flags, positional=RELEASED_ORDER.get(command.__name__, "").split())

    @functools.wraps(command)
    def run(*args: Any, **kwargs: Any) -> None:
        bound = expanded.bind(*args, **kwargs)
        bound.apply_defaults()
        values = bound.arguments
        filled = {
            name: group(**{field: values.pop(field) for field in signature(group).parameters})
            for name, group in groups.items()
        }
        command(**values, **filled)

    # Typer reads both of these.
    run.__signature__ = expanded  # type: ignore[attr-defined]
    run.__annotations__ = {flag.name: flag.annotation for flag in flags}
    return run


def _signature_of(flags: list[Parameter], positional: list[str]) -> Signature:
    """Returns a signature that starts with the flags named in `positional`. The rest are keyword-only."""
    first = sorted(
        (flag.replace(kind=Parameter.POSITIONAL_OR_KEYWORD) for flag in flags if flag.name in positional),
        key=lambda flag: positional.index(flag.name),
    )
    rest = [flag.replace(kind=Parameter.KEYWORD_ONLY) for flag in flags if flag.name not in positional]
    return Signature(first + rest)
