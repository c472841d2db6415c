"""A flag that is declared in a group reaches the command line, Python callers and `Engine`."""

import inspect
from dataclasses import dataclass, fields
from typing import Annotated

import pytest
import typer
from typer.testing import CliRunner

import eagle3_gguf
from eagle3_gguf.cli.flag_groups import with_flag_groups
from eagle3_gguf.cli.generate import generate
from eagle3_gguf.cli.options import EngineOptions
from eagle3_gguf.cli.serve_options import ServerEngineOptions


@dataclass(frozen=True, kw_only=True)
class Size:
    width: Annotated[int, typer.Option("-w", envvar="TEST_WIDTH")] = 1
    height: int = 2


def test_a_group_becomes_flags_and_arrives_filled_in():
    calls = []

    @with_flag_groups
    def draw(*, name: Annotated[str, typer.Argument()], size: Size):
        calls.append((name, size))

    app = typer.Typer()
    app.command()(draw)
    CliRunner().invoke(app, ["a", "-w", "3"])
    CliRunner().invoke(app, ["b", "--height", "4"], env={"TEST_WIDTH": "5"})
    draw(name="c", height=6)
    assert calls == [("a", Size(width=3)), ("b", Size(width=5, height=4)), ("c", Size(height=6))]


def test_a_flag_that_is_declared_twice_is_refused():
    def draw(*, size: Size, width: int = 0): ...

    with pytest.raises(ValueError, match="width"):
        with_flag_groups(draw)


def test_a_command_takes_positional_arguments_from_python(tiny, plain, capsys):
    generate("Hello", None, tiny.target, tiny.good, 256, 1, temperature=0, max_tokens=8)
    assert capsys.readouterr().out == plain.generate("Hello", temperature=0, max_tokens=8).text + "\n"


def test_every_argument_of_the_engine_has_a_flag():
    arguments = inspect.signature(eagle3_gguf.Engine).parameters.keys()
    assert arguments - {field.name for field in fields(EngineOptions)} == {"parallel", "batch_size"}
    assert arguments == ServerEngineOptions().engine_arguments(EngineOptions()).keys()
