"""Defines the `eagle3-gguf generate` command."""

import json
import sys
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, style

import eagle3_gguf
from eagle3_convert.errors import Eagle3Error
from eagle3_convert.files.inputs import read_stream, read_text
from eagle3_gguf.cli import options
from eagle3_gguf.cli.flag_groups import with_flag_groups
from eagle3_gguf.cli.sampling_options import SamplingOptions
from eagle3_gguf.cli.summary import summary
from eagle3_gguf.results import Piece


@with_flag_groups
def generate(
    *,
    prompt: Annotated[
        str | None, Argument(help="The prompt. Without it or -f, standard input is read.")
    ] = None,
    file: Annotated[Path | None, Option("-f", "--file", help="Read the prompt from this file.")] = None,
    engine_options: options.EngineOptions,
    sampling: SamplingOptions,
    system: options.System = None,
    raw: Annotated[
        bool, Option("--raw", help="Continue the prompt as it is, with no chat template.")
    ] = False,
    as_json: options.AsJson = False,
    show_drafts: Annotated[
        bool, Option("--show-drafts", help="Colour the accepted draft tokens, even in a pipe.")
    ] = False,
) -> None:
    """Answer one prompt. The text streams to standard output."""
    if show_drafts and as_json:
        raise Eagle3Error("--show-drafts colours the text, which --json replaces. Drop one of them.")
    text = _read_prompt(prompt, file)
    with eagle3_gguf.Engine(**asdict(engine_options)) as engine:
        request = {"system": system, "raw": raw, **sampling.generate_arguments(engine)}
        if as_json:
            print(json.dumps(asdict(engine.generate(text, **request))), flush=True)
        else:
            _print_answer(engine.stream(text, **request), engine.ctx_size, show_drafts)


def _read_prompt(prompt: str | None, file: Path | None) -> str:
    """Returns the prompt from the argument, the file or standard input, and refuses an empty one."""
    if prompt is not None and file is not None:
        raise Eagle3Error("There are two prompts. Give either PROMPT or -f, not both.")
    # As in llama.cpp, the newline that ends a file is not part of the prompt.
    if file is not None:
        prompt = read_text(file).removesuffix("\n")
    elif prompt is None and sys.stdin is not None and not sys.stdin.isatty():
        prompt = read_stream(sys.stdin.buffer, "Standard input").removesuffix("\n")
    if not prompt:
        raise Eagle3Error(
            "The prompt is empty. Give it as an argument, in a file with -f, or on standard input."
        )
    return prompt


def _print_answer(pieces: Iterable[Piece], ctx_size: int, show_drafts: bool) -> None:
    """Streams the text to standard output, and then prints its summary to standard error."""
    result = None
    try:
        for piece in pieces:
            split = piece.drafted_characters if show_drafts else 0
            drafted = style(piece.text[:split], fg="green") if split else ""
            print(drafted + piece.text[split:], end="", flush=True)
            result = piece.result
    finally:
        print(flush=True)
    if result is not None:
        print(summary(result, ctx_size), file=sys.stderr)
