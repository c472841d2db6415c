"""The `eagle3-gguf` command."""

import io
import logging
import os
import signal
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from eagle3_convert.errors import Eagle3Error
from eagle3_gguf.cli.bench import bench
from eagle3_gguf.cli.chat import chat
from eagle3_gguf.cli.check import check
from eagle3_gguf.cli.convert import convert
from eagle3_gguf.cli.device_flags import CommandWithSwitches
from eagle3_gguf.cli.doctor import doctor
from eagle3_gguf.cli.generate import generate
from eagle3_gguf.cli.inspect import inspect
from eagle3_gguf.cli.llama_server_flags import LlamaServerCommand
from eagle3_gguf.cli.serve import serve
from eagle3_gguf.cli.train import train
from eagle3_gguf.process.signals import ENDING_SIGNALS

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for command in (convert, inspect, check, generate, chat, bench, train, doctor):
    app.command(cls=CommandWithSwitches)(command)
app.command(cls=LlamaServerCommand)(serve)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"eagle3-gguf {version('eagle3-gguf')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Convert or train drafters, and generate with them on llama.cpp."""


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return ("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage()


def _set_up_output() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    for package in ("eagle3_gguf", "eagle3_convert"):
        logger = logging.getLogger(package)
        logger.handlers = [handler]
        logger.setLevel(logging.DEBUG if os.environ.get("EAGLE3_GGUF_VERBOSE") else logging.INFO)
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")  # its failures reach the user as our one message
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="replace")


def main() -> None:
    _set_up_output()
    # Unwind as for Ctrl-C, so that partial files go and child processes end.
    for number in ENDING_SIGNALS:
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda caught, _: sys.exit(128 + caught))
    try:
        app(prog_name="eagle3-gguf")
    except Eagle3Error as error:
        sys.exit(f"Error: {error}")
    except MemoryError:
        sys.exit("Error: Out of memory. Close other programs, or use a smaller model or context.")
    except OSError as error:
        # Files are handled where they are opened, which leaves standard output.
        if error.filename is not None:
            sys.exit(f"Error: {error.filename}: {error.strerror}. Check the path and its permissions.")
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or exiting would fail on it again
        sys.exit(f"Error: Cannot write the output: {error.strerror}. Free some space, or send it elsewhere.")
