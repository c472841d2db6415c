"""The entry point of `eagle3-gguf`, which registers the commands and turns errors into messages."""

import sys
from importlib.metadata import version
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from eagle3_convert.errors import Eagle3Error
from eagle3_gguf.cli.bench import bench
from eagle3_gguf.cli.chat import chat
from eagle3_gguf.cli.check import check
from eagle3_gguf.cli.convert import convert
from eagle3_gguf.cli.doctor import doctor
from eagle3_gguf.cli.generate import generate
from eagle3_gguf.cli.inspect import inspect
from eagle3_gguf.cli.llama_server_flags import LlamaServerCommand
from eagle3_gguf.cli.models import list_models, pull, rm
from eagle3_gguf.cli.serve import serve
from eagle3_gguf.cli.switches import CommandWithSwitches
from eagle3_gguf.cli.train import train
from eagle3_gguf.process import command_setup, forced_exit


class _Commands(TyperGroup):
    """The group of all commands, which knows what Ollama's users mean by `run`."""

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if args[:1] == ["run"]:
            ctx.fail("No such command 'run'. Use `chat MODEL`, or `generate -m MODEL PROMPT` for one answer.")
        return super().resolve_command(ctx, args)


app = typer.Typer(
    cls=_Commands,
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for command in (convert, inspect, check, generate, chat, bench, train, doctor):
    app.command(cls=CommandWithSwitches)(command)
app.command(cls=LlamaServerCommand)(serve)
for name, manage in (("list", list_models), ("pull", pull), ("rm", rm)):
    app.command(name, cls=CommandWithSwitches)(manage)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"eagle3-gguf {version('eagle3-gguf')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Convert or train drafters, and generate with them on llama.cpp."""


def main() -> None:
    """Runs the command line. A failure that the user can fix ends with one message and no traceback."""
    command_setup.set_up_output()
    command_setup.unwind_on_signals()
    if sys.argv[1:2] == ["serve"]:  # The watchdog stays until the process ends, so `serve` cannot own it.
        forced_exit.start_watchdog()
    try:
        app(prog_name="eagle3-gguf")
    except Eagle3Error as error:
        sys.exit(f"Error: {error}")
    except MemoryError:
        sys.exit("Error: Out of memory. Close other programs, or use a smaller model or context.")
    except OSError as error:
        if error.filename is not None:
            sys.exit(f"Error: {error.filename}: {error.strerror}. Check the path and its permissions.")
        # Errors in reading and writing files are handled where they happen, which leaves standard output.
        command_setup.discard_standard_output()
        sys.exit(f"Error: Cannot write the output: {error.strerror}. Free some space, or send it elsewhere.")
