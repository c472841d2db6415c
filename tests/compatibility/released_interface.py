"""Compares today's Python names and command line with the snapshots of a release.

A line of `names.txt` is `module[:name[.member]] kind [detail]`. The detail is a signature, in which `...`
stands for a default that is not a simple literal, or the name of a base class. A line of `commands.txt` is
`command kind name traits`, where the traits are JSON.
"""

import ast
import functools
import importlib
import inspect
import json
import math
import textwrap
from contextlib import suppress
from inspect import Parameter, Signature
from pathlib import Path
from typing import Literal, get_args, get_origin

import typer

RELEASES = sorted((Path(__file__).parent / "releases").glob("[0-9]*"))
PROGRAM = "eagle3-gguf"

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def read_lines(path):
    return path.read_text(encoding="utf-8").splitlines()


def is_literal(value):
    if type(value) in (tuple, list):
        return all(map(is_literal, value))
    if type(value) is float:
        return math.isfinite(value)
    return value is None or type(value) in (bool, int, str, bytes)


def resolve(name):
    """Returns what a program gets when it imports `module:name.member`."""
    module, _, path = name.partition(":")
    return functools.reduce(getattr, path.split(".") if path else (), importlib.import_module(module))


def needs_an_instance(cls, name):
    member = inspect.getattr_static(cls, name, None)
    return hasattr(member, "__get__") and not (
        isinstance(member, classmethod | staticmethod) or inspect.ismethod(getattr(cls, name))
    )


def method_signature(cls, name):
    """Returns the signature that a caller sees, which has no `self`."""
    signature = inspect.signature(getattr(cls, name))
    parameters = list(signature.parameters.values())
    if needs_an_instance(cls, name) and parameters and parameters[0].kind in _POSITIONAL:
        del parameters[0]
    return signature.replace(parameters=parameters)


@functools.cache
def declared_attributes(cls):
    """Returns the names that the class itself annotates, or that its source assigns to `self`."""
    names = set(inspect.get_annotations(cls))
    with suppress(OSError, TypeError):  # Built-in and generated classes have no source.
        for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(cls)))):
            match node:
                case ast.Attribute(value=ast.Name(id="self"), ctx=ast.Store()):
                    names.add(node.attr)
    return names


def signature_breaks(released_text, current: Signature):
    """Yields each way in which a call that suited the released signature could now go wrong."""
    released = inspect.signature(eval(f"lambda {released_text[1:-1]}: None", {})).parameters
    now = current.parameters
    for position, (name, old) in enumerate(released.items()):
        if old.kind in _VARIADIC:
            kinds = [each.kind for each in now.values()]
            if old.kind not in kinds:
                yield f"{old} is gone"
            elif old.kind is Parameter.VAR_POSITIONAL and kinds.index(old.kind) != position:
                yield f"{old} has moved"
        elif (new := now.get(name)) is None:
            yield f"parameter {name} is gone"
        elif new.kind is not old.kind:
            yield f"parameter {name} is now {new.kind.description}"
        elif old.kind in _POSITIONAL and list(now).index(name) != position:
            yield f"parameter {name} has moved"
        elif old.default is not Parameter.empty and new.default is Parameter.empty:
            yield f"parameter {name} has lost its default"
        elif is_literal(old.default) and repr(new.default) != repr(old.default):
            yield f"parameter {name} defaults to {new.default!r}, not {old.default!r}"
    for name, new in now.items():
        if name not in released and new.kind not in _VARIADIC and new.default is Parameter.empty:
            yield f"new parameter {name} has no default"


def _breaks_of_name(name, kind, detail=None):
    owner, _, member = name.rpartition(".")
    if kind == "attribute":
        cls = resolve(owner)
        if not (hasattr(cls, member) or any(member in declared_attributes(each) for each in cls.__mro__)):
            yield "the attribute is gone"
        return
    found = resolve(name)
    if kind in ("class", "base") and not inspect.isclass(found):
        yield "it is no longer a class"
    elif kind == "base":
        if resolve(detail) not in found.__mro__:
            yield f"it is no longer a subclass of {detail}"
    elif kind in ("method", "classmethod"):
        if kind == "classmethod" and needs_an_instance(resolve(owner), member):
            yield "it now needs an instance"
        yield from signature_breaks(detail, method_signature(resolve(owner), member))
    elif detail:
        yield from signature_breaks(detail, inspect.signature(found))


def name_breaks(lines):
    """Returns a message for every released name that is missing, or cannot be called as before."""
    breaks = []
    for line in lines:
        name, *description = line.split(" ", 2)
        try:
            breaks += [f"{name}: {each}" for each in _breaks_of_name(name, *description)]
        except (ImportError, AttributeError, TypeError, ValueError) as error:
            breaks.append(f"{name}: {type(error).__name__}: {error}")
    return breaks


def commands_of(app):
    group = typer.main.get_command(app)
    return {PROGRAM: group, **group.commands}


def parameters_of(commands, title):
    """Returns a command's positional arguments in order, and its options by every spelling."""
    group, command = commands[PROGRAM], commands[title]
    parent = group.context_class(group, **group.context_settings)  # It names the flags for help.
    parameters = command.get_params(command.context_class(command, parent, **command.context_settings))
    arguments = [each for each in parameters if each.param_type_name == "argument"]
    options = [each for each in parameters if each.param_type_name == "option"]
    return arguments, {flag: each for each in options for flag in (*each.opts, *each.secondary_opts)}


def _choices_of(parameter):
    if hasattr(parameter, "type"):  # Older releases of Typer use click's types.
        return getattr(parameter.type, "choices", None)
    annotation = parameter.type_descriptor.annotation
    return get_args(annotation) if get_origin(annotation) is Literal else None


def traits_of(parameter):
    """Returns what a command line can depend on, leaving out whatever is absent or off."""
    traits = {
        "values": 0 if getattr(parameter, "is_flag", False) else parameter.nargs,
        "default": parameter.default if is_literal(parameter.default) else str(parameter.default),
        "multiple": parameter.multiple or None,
        "required": parameter.required or None,
        "envvar": parameter.envvar,
        "choices": _choices_of(parameter),
        "negations": parameter.secondary_opts or None,
    }
    return json.loads(json.dumps({key: value for key, value in traits.items() if value is not None}))


def _trait_breaks(released, parameter):
    now = traits_of(parameter)
    for key in ("values", "default", "multiple"):
        if now.get(key) != released.get(key):
            yield f"{key} is {now.get(key)!r}, not {released.get(key)!r}"
    if "envvar" in released and now.get("envvar") != released["envvar"]:
        yield f"it no longer reads {released['envvar']}"
    if "choices" in now and not set(released.get("choices", [None])) <= set(now["choices"]):
        yield f"it takes only {now['choices']}"
    if not set(released.get("negations", ())) <= set(now.get("negations", ())):
        yield f"it has lost one of {released['negations']}"
    if now.get("required") and not released.get("required"):
        yield "it is now required"


def parse(command, arguments):
    """Returns the values that the command would run with, or None if it refuses the arguments."""
    try:
        return command.make_context(command.name, list(arguments)).params
    except Exception:  # Both the parser and the project have errors of their own.
        return None


def is_ignored(command, flag, values):
    """Returns whether the flag and its values are accepted, and leave the flag after them its meaning."""
    expected = parse(command, ["--port", "1234"])
    return expected is not None and parse(command, [flag, *["7"] * values, "--port", "1234"]) == expected


def command_breaks(lines, app):
    """Returns a message for every released command, argument or flag that would now be read otherwise."""
    commands, breaks, released = commands_of(app), [], {}
    for line in lines:
        title, kind, name, text = line.split(" ", 3)
        if title not in commands:
            breaks.append(f"{title}: the command is gone")
            continue
        traits, (arguments, options) = json.loads(text), parameters_of(commands, title)
        if kind == "ignored":
            # A flag may gain a meaning, so long as it takes as many values as it did.
            is_declared = name in options and traits_of(options[name])["values"] == traits["values"]
            if not (is_declared or is_ignored(commands[title], name, traits["values"])):
                breaks.append(f"{title} {name}: it is no longer accepted")
            continue
        known = {str(number): each for number, each in enumerate(arguments, 1)} | options
        found = {spelling: known.get(spelling) for spelling in name.split(",")}
        breaks += [f"{title} {spelling}: the {kind} is gone" for spelling in found if not found[spelling]]
        parameters = {each.name: each for each in found.values() if each}
        if len(parameters) > 1:
            breaks.append(f"{title} {name}: the spellings now mean different things")
        for parameter in parameters.values():
            breaks += [f"{title} {name}: {each}" for each in _trait_breaks(traits, parameter)]
        released.setdefault(title, set()).update(parameters)
    for title, names in released.items():
        added = [each for each in commands[title].params if each.name not in names]
        breaks += [f"{title} {each.opts[0]}: it is new and required" for each in added if each.required]
    return list(dict.fromkeys(breaks))
