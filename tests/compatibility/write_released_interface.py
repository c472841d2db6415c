"""Writes the snapshots of a release: its Python names, its command line and its HTTP routes.

Run it on the commit that is being released, after write_released_files.py, whose target it loads:

    python -m tests.compatibility.write_released_interface tests/compatibility/releases/VERSION

The tests read every folder in releases/. Never write over the folder of an earlier release.
"""

import ast
import importlib
import inspect
import json
import logging
import re
import sys
from contextlib import suppress
from pathlib import Path
from unittest import mock

from fastapi.routing import iter_route_contexts
from pydantic import BaseModel

from tests.compatibility.released_interface import (
    commands_of,
    declared_attributes,
    is_ignored,
    is_literal,
    method_signature,
    needs_an_instance,
    parameters_of,
    resolve,
    traits_of,
)

PACKAGES = ("eagle3_convert", "eagle3_gguf")


def source_files():
    for package in PACKAGES:
        root = Path(importlib.import_module(package).__file__).parent
        for path in sorted(root.rglob("*.py")):
            yield (
                ".".join(path.relative_to(root.parent).with_suffix("").parts).removesuffix(".__init__"),
                path,
            )


def signature_text(signature):
    class Other:
        def __repr__(self):
            return "..."

    parameters = [
        each.replace(
            annotation=each.empty,
            default=each.default if each.default is each.empty or is_literal(each.default) else Other(),
        )
        for each in signature.parameters.values()
    ]
    return str(inspect.Signature(parameters))


def defined_names(source):
    """Yields what a module or a class defines, and not what it imports."""
    for node in source.body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            for each in ast.walk(node):
                if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store):
                    yield each.id


def is_ours(cls):
    return cls.__module__.partition(".")[0] in PACKAGES


def member_lines(name, cls):
    """A public base has lines of its own. A private base's members are listed as the class's."""
    owners = [each for each in cls.__mro__ if each is cls or (is_ours(each) and each.__name__[0] == "_")]
    members = set()
    for owner in owners:
        written = defined_names(ast.parse(inspect.getsource(owner)).body[0])
        members |= {each for each in written if each.endswith("__") and callable(getattr(cls, each, None))}
        members |= {each for each in (*vars(owner), *declared_attributes(owner)) if each[0] != "_"}
    members -= {"__init__", "__post_init__", "__new__", "__del__"}
    members -= {each for each in dir(BaseModel) if each.startswith("model_") and issubclass(cls, BaseModel)}
    for member in members:
        found = getattr(cls, member, None)
        if inspect.isfunction(inspect.unwrap(found)) or inspect.ismethod(found):
            kind = "method" if needs_an_instance(cls, member) else "classmethod"
            yield f"{name}.{member} {kind} {signature_text(method_signature(cls, member))}"
        elif hasattr(cls, member) and not needs_an_instance(cls, member):
            yield f"{name}.{member} value"
        else:
            yield f"{name}.{member} attribute"


def class_lines(name, cls):
    line = f"{name} class"
    if not getattr(cls, "_is_protocol", False):
        with suppress(ValueError):  # Exceptions and C structures have no signature.
            line += f" {signature_text(inspect.signature(cls))}"
    yield line
    for base in cls.__mro__[1:]:
        is_builtin = base.__module__ == "builtins" and base not in (object, BaseException)
        if is_builtin or (is_ours(base) and base.__name__[0] != "_"):
            yield f"{name} base {base.__module__}:{base.__name__}"
    yield from member_lines(name, cls)


def name_lines():
    for module, path in source_files():
        if "._" in module:
            continue
        yield f"{module} module"
        source = ast.parse(path.read_text(encoding="utf-8"))
        exported = vars(resolve(module)).get("__all__", ())
        for each in {*defined_names(source), *exported} - {"logger"}:
            if each.startswith("_") or not hasattr(resolve(module), each):
                continue
            found = resolve(name := f"{module}:{each}")
            if inspect.isclass(found) and is_ours(found):
                yield from class_lines(name, found)
            elif inspect.isfunction(inspect.unwrap(found) if callable(found) else found):
                yield f"{name} function {signature_text(inspect.signature(found))}"
            else:
                yield f"{name} value"


def command_lines(app):
    commands = commands_of(app)
    for title in commands:
        arguments, options = parameters_of(commands, title)
        for number, each in enumerate(arguments, 1):
            yield f"{title} argument {number} {json.dumps(traits_of(each))}"
        for each in options.values():
            yield f"{title} option {','.join(each.opts)} {json.dumps(traits_of(each))}"
    # The flags that `serve` ignores are found by trying every word in the source that looks like a flag.
    text = " ".join(path.read_text(encoding="utf-8") for _, path in source_files())
    words = set(re.findall(r"(?<![\w-])--?[a-zA-Z][\w-]*", text))
    for flag in words - set(parameters_of(commands, "serve")[1]):
        if counts := [count for count in (1, 0) if is_ignored(commands["serve"], flag, count)]:
            yield f"serve ignored {flag} {json.dumps({'values': counts[0]})}"


def route_lines(app, target):
    """Runs `serve` up to the point where it hands its application to uvicorn."""
    with mock.patch("uvicorn.Config", side_effect=InterruptedError) as config, suppress(InterruptedError):
        app(["serve", "-m", str(target), "--no-draft", "--port", "0", "-t", "1"], standalone_mode=False)
    for route in iter_route_contexts(config.call_args.args[0].routes):
        yield from (f"{method} {route.path}" for method in route.methods)


def main(folder):
    logging.disable(logging.WARNING)
    app = resolve("eagle3_gguf.cli.main:app")
    snapshots = {
        "names.txt": name_lines(),
        "commands.txt": command_lines(app),
        "routes.txt": route_lines(app, folder / "target.gguf"),
    }
    for name, lines in snapshots.items():
        (folder / name).write_text("\n".join(sorted(set(lines))) + "\n", encoding="utf-8", newline="\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
