"""Every released Python name, flag and HTTP route still works as it did."""

import http.client
import re
import subprocess
import sys
import time
from contextlib import closing
from typing import Annotated

import pytest
import typer

from tests.compatibility.released_interface import (
    RELEASES,
    command_breaks,
    commands_of,
    is_ignored,
    name_breaks,
    parse,
    read_lines,
    resolve,
)

each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def assert_none(breaks):
    if breaks:
        pytest.fail("\n".join([f"{len(breaks)} released things are broken:", *breaks]), pytrace=False)


def test_the_first_release_is_among_those_checked():
    assert "0.1.0" in [each.name for each in RELEASES]


@each_release
def test_every_released_name_is_there_and_can_be_called_as_before(release):
    assert_none(name_breaks(read_lines(release / "names.txt")))


@each_release
def test_every_released_flag_is_read_as_before(release):
    assert_none(command_breaks(read_lines(release / "commands.txt"), resolve("eagle3_gguf.cli.main:app")))


def test_serve_takes_a_bare_switch_and_refuses_an_unknown_flag():
    serve = commands_of(resolve("eagle3_gguf.cli.main:app"))["serve"]
    assert parse(serve, ["-fa", "-c4096"]) == parse(serve, ["-fa", "on", "-c", "4096"]) != parse(serve, [])
    assert parse(serve, ["-fa", "on"])
    assert not is_ignored(serve, "--no-such-flag", 0)


def status_of(port, route):
    method, path = re.sub(r"\{.*\}", "org/tiny", route).split()
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request(
            method, path, "{}" if method == "POST" else None, {"Content-Type": "application/json"}
        )
        return connection.getresponse().status


@each_release
def test_every_released_route_is_served(release, tmp_path):
    command = [sys.executable, "-m", "eagle3_gguf", "serve", "-m", release / "target.gguf", "--no-draft"]
    command += [
        "--port",
        "0",
        "-t",
        "1",
        "-c",
        "256",
        "--alias",
        "org/tiny",
        "--jinja",
        "--threads-http",
        "2",
    ]
    log, deadline = tmp_path / "log", time.monotonic() + 120
    with log.open("wb") as output, subprocess.Popen(command, stdout=output, stderr=output) as server:
        try:
            while not (found := re.search(r"http://127\.0\.0\.1:(\d+)\s", log.read_text())):
                assert server.poll() is None, log.read_text()
                assert time.monotonic() < deadline, log.read_text()
                time.sleep(0.05)
            port = int(found[1])
            statuses = {route: status_of(port, route) for route in read_lines(release / "routes.txt")}
            assert (status_of(port, "POST /missing"), status_of(port, "POST /health")) == (404, 405)
        finally:
            server.kill()
    # A route that exists may refuse the empty body, with 400.
    assert_none(
        [
            f"{route}: HTTP {status}"
            for route, status in statuses.items()
            if status != 200 and not (status == 400 and route.startswith("POST"))
        ]
    )


@pytest.mark.parametrize(
    ("imports", "unwanted"),
    [
        (
            "from eagle3_convert import Eagle3Error, Overrides, convert_drafter, convert_target;"
            "from eagle3_convert.blocks.qwen3 import *; from eagle3_convert.drafter import find_target;"
            "from eagle3_convert.gguf_header import read_header; from eagle3_convert.packing import Pack;"
            "from eagle3_convert.sources import locate; import eagle3_convert.rewiring",
            {"eagle3_gguf", "llama_cpp"},
        ),
        (
            "import eagle3_gguf; from eagle3_gguf.models import Models, cache_folder, convert;"
            "from eagle3_gguf.settings import Sampling; from eagle3_gguf.cli.main import main",
            {"llama_cpp"},
        ),
    ],
    ids=["eagle3_convert", "eagle3_gguf"],
)
def test_released_paths_import_without_llama_cpp(imports, unwanted):
    program = f"{imports}; import sys; print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert not unwanted & set(done.stdout.split())


PLANTED_SNAPSHOT = """\
planted module
planted:LIMIT value
planted:Model class (path)
planted:Model base planted:Base
planted:Model.close method (force=False)
planted:Model.open classmethod (path)
planted:Model.path attribute
planted:load function (path, size=8, *, fast=...)
"""
PLANTED_SOURCE = """\
LIMIT = 1
class Base:
    pass
class Model(Base):
    def __init__(self, path):
        self.path = path
    def close(self, force=False): ...
    @classmethod
    def open(cls, path): ...
def load(path, size=8, *, fast=object()): ...
"""


@pytest.fixture
def breaks_after(tmp_path, monkeypatch):
    """Returns a function that compares the snapshot above with an edited copy of the source above."""

    def compare(old, new):
        assert old in PLANTED_SOURCE
        (tmp_path / "planted.py").write_text(PLANTED_SOURCE.replace(old, new))
        monkeypatch.syspath_prepend(tmp_path)
        return name_breaks(PLANTED_SNAPSHOT.splitlines())

    yield compare
    sys.modules.pop("planted", None)


@pytest.mark.parametrize(
    ("old", "new", "phrases"),
    [
        ("LIMIT", "MOST", ["no attribute 'LIMIT'"]),
        ("def close", "def shut", ["no attribute 'close'"]),
        ("self.path", "self.file", ["Model.path: the attribute is gone"]),
        ("Model(Base)", "Model", ["no longer a subclass"]),
        ("(path, size=8,", "(size=8, path=None,", ["path has moved", "size has moved"]),
        ("size=8, *", "*, size=8", ["size is now keyword-only"]),
        ("size=8", "size=9", ["size defaults to 9, not 8"]),
        ("fast=object()", "fast", ["fast has lost its default"]),
        ("force=False", "now=False", ["force is gone"]),
        ("(self, path)", "(self, path, config)", ["new parameter config has no default"]),
        ("@classmethod", "", ["now needs an instance"]),
    ],
)
def test_a_planted_break_is_caught(breaks_after, old, new, phrases):
    for message, phrase in zip(breaks_after(old, new), phrases, strict=True):
        assert phrase in message


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("size=8,", "size=8, added=None,"),
        ("self.path = path", "self.file = path\n    path = property(lambda self: self.file)"),
        ("def load", "class Renamed(Model): ...\nModel = Renamed\ndef load"),
        ("LIMIT = 1", "def __getattr__(name):\n    if name == 'LIMIT': return 1\n    raise AttributeError"),
    ],
)
def test_a_compatible_change_is_let_through(breaks_after, old, new):
    assert breaks_after(old, new) == []


def test_planted_breaks_in_a_command_line_are_caught():
    app = typer.Typer(add_completion=False)
    app.callback()(lambda: None)

    @app.command()
    def serve(
        added: Annotated[str, typer.Option()],
        port: Annotated[int, typer.Option("--port")] = 80,
        fast: Annotated[int, typer.Option("--fast")] = 0,
        key: str = "",
    ):
        pass

    snapshot = [
        'chat option --port {"values": 1}',
        'serve argument 1 {"values": 1}',
        'serve ignored --jinja {"values": 0}',
        'serve option --fast {"values": 0, "default": false}',
        'serve option --key {"values": 1, "default": "", "envvar": "KEY"}',
        'serve option -p,--port {"values": 1, "default": 8080}',
    ]
    assert command_breaks(snapshot, app) == [
        "chat: the command is gone",
        "serve 1: the argument is gone",
        "serve --jinja: it is no longer accepted",
        "serve --fast: values is 1, not 0",
        "serve --key: it no longer reads KEY",
        "serve -p: the option is gone",
        "serve -p,--port: default is 80, not 8080",
        "serve --added: it is new and required",
    ]
