"""`eagle3-gguf generate`"""

import json
import sys
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, style

import eagle3_gguf
from eagle3_convert.errors import Eagle3Error
from eagle3_convert.files.inputs import read_stream, read_text
from eagle3_gguf.cli import options
from eagle3_gguf.cli.device_flags import with_device_flags
from eagle3_gguf.cli.summary import summary
from eagle3_gguf.config.sampling import Sampling
from eagle3_gguf.results import Piece


@with_device_flags
def generate(
    prompt: Annotated[
        str | None, Argument(help="The prompt. Without it or -f, standard input is read.")
    ] = None,
    file: Annotated[Path | None, Option("-f", "--file", help="Read the prompt from this file.")] = None,
    model: options.Model = None,
    draft: options.Draft = None,
    ctx_size: options.ContextSize = None,
    threads: options.Threads = None,
    n_gpu_layers: options.GpuLayers = None,
    no_draft: options.NoDraft = False,
    chain: options.Chain = None,
    stock_kernels: options.StockKernels = False,
    chat_template_file: options.TemplateFile = None,
    temperature: options.Temperature = Sampling.temperature,
    top_k: options.TopK = Sampling.top_k,
    top_p: options.TopP = Sampling.top_p,
    min_p: options.MinP = Sampling.min_p,
    repeat_penalty: options.RepeatPenalty = Sampling.repeat_penalty,
    seed: options.Seed = None,
    stop: options.Stop = None,
    max_tokens: options.MaxTokens = None,
    system: options.System = None,
    raw: Annotated[
        bool, Option("--raw", help="Continue the prompt as it is, with no chat template.")
    ] = False,
    as_json: options.Json = False,
    no_lookup: options.NoLookup = False,
    no_tree: options.NoTree = False,
    draft_window: options.DraftWindow = None,
    show_drafts: Annotated[
        bool, Option("--show-drafts", help="Colour the tokens that were drafted, even into a pipe.")
    ] = False,
    **devices: Any,
) -> None:
    """Answer one prompt. The text streams to standard output."""
    sampling = Sampling(
        temperature, top_k, top_p, min_p, repeat_penalty, seed
    )  # checked before the slow part
    if show_drafts and as_json:
        raise Eagle3Error("--show-drafts colours the text, which --json replaces. Drop one of them.")
    text = _read_prompt(prompt, file)
    with eagle3_gguf.Engine(**options.engine_arguments(locals())) as engine:
        request = {"max_tokens": max_tokens, "stop": stop, "system": system, "raw": raw, **asdict(sampling)}
        if as_json:
            print(json.dumps(asdict(engine.generate(text, **request))), flush=True)
        else:
            _show(engine.stream(text, **request), engine.ctx_size, show_drafts)


def _read_prompt(prompt: str | None, file: Path | None) -> str:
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


def _show(pieces: Iterable[Piece], ctx_size: int, show_drafts: bool) -> None:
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
