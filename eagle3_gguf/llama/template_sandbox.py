"""Runs a chat template's Jinja as transformers does, within limits on its time and on its output."""

import json
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import meta, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import SandboxedEnvironment
from jinja2.visitor import NodeTransformer

from eagle3_convert.errors import Eagle3Error

MAX_SECONDS = 5.0  # This is processor time, so a busy machine does not cause a refusal.
MAX_CHARACTERS = 1 << 27
_MAX_BITS = 1 << 16

# These are the times, by the wall clock and by this thread's, at which the running template must stop.
_deadline: ContextVar[tuple[float, float] | None] = ContextVar("deadline", default=None)


class TemplateLimitError(Eagle3Error):
    """A chat template ran for too long, or made too much text."""


def _refuse(problem: str) -> NoReturn:
    raise TemplateLimitError(
        f"The chat template {problem}. Send fewer messages, or pass another with --chat-template-file."
    )


@contextmanager
def time_limit() -> Iterator[None]:
    """Makes all the renderings within the block share one limit on their time."""
    token = _deadline.set(
        _deadline.get() or (time.monotonic() + MAX_SECONDS, time.thread_time() + MAX_SECONDS)
    )
    try:
        yield
    finally:
        _deadline.reset(token)


def _check_time() -> None:
    # The wall clock is the cheaper to read, and it is never behind the other.
    if (deadline := _deadline.get()) and time.monotonic() > deadline[0] and time.thread_time() > deadline[1]:
        _refuse(f"ran for longer than the limit of {MAX_SECONDS:g} seconds")


def _check_size(size: int) -> None:
    if size > MAX_CHARACTERS:
        _refuse(f"made a text over the limit of {MAX_CHARACTERS} characters")


# Taking the context keeps Jinja from calling these filters while it compiles.
@jinja2.pass_context
def _timed(_: Context, items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _check_time()
        yield item


@jinja2.pass_context
def _sized(_: Context, value: Any) -> Any:
    _check_size(len(value) if isinstance(value, str | list) else 0)
    return value


class _AddChecks(NodeTransformer):
    """Makes every loop check the time, and every concatenation its size."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node, *args, **kwargs)
        if isinstance(node, nodes.For):
            node.iter = nodes.Filter(node.iter, "_timed", [], [], None, None, lineno=node.lineno)
        if isinstance(node, nodes.Concat | nodes.Add):
            return nodes.Filter(node, "_sized", [], [], None, None, lineno=node.lineno)
        return node


class _Sandbox(SandboxedEnvironment):
    intercepted_binops = frozenset(("*", "**"))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _check_time()
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > _MAX_BITS:
                _refuse(f"made a number over the limit of {_MAX_BITS} bits")
        for sequence, count in ((left, right), (right, left)):
            if isinstance(sequence, str | list | tuple) and isinstance(count, int):
                _check_size(len(sequence) * count)
        return super().call_binop(context, operator, left, right)


class _GenerationTag(Extension):
    """Renders `{% generation %}`, with which transformers marks the assistant's turns, as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _listed(value: Any) -> list[Any]:
    if not isinstance(value, Iterator):
        raise TypeError(f"{type(value).__name__} cannot be written as JSON")
    return list(value)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Replaces Jinja's own `tojson` filter, which escapes for HTML and fails on the result of `map`."""
    return json.dumps(value, ensure_ascii=ensure_ascii, default=_listed, **options)


class BoundedTemplate:
    """A compiled template."""

    def __init__(self, source: str) -> None:
        environment = _Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
        )
        environment.filters |= {"tojson": _to_json, "_timed": _timed, "_sized": _sized}
        del environment.globals["lipsum"]  # It loops for as long as it is told to, with no check on the time.
        environment.globals["raise_exception"] = _raise_exception
        environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        self._tree = _AddChecks().visit(environment.parse(source)).set_environment(environment)
        self._template = environment.from_string(self._tree)

    def inputs(self) -> set[str]:
        """Returns the names of the variables that the template may read without having set them."""
        return meta.find_undeclared_variables(self._tree)

    def render(self, variables: Mapping[str, Any]) -> str:
        parts, size = [], 0
        with time_limit():
            for part in self._template.generate(variables):
                _check_size(size := size + len(part))
                parts.append(part)
        return "".join(parts)
