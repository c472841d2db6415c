"""Defines the `eagle3-gguf generate` command."""

import json
import os
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import eagle3_gguf
from eagle3_convert.errors import Eagle3Error
from eagle3_gguf.cli import options
from eagle3_gguf.cli.flag_groups import with_flag_groups
from eagle3_gguf.cli.plain_answer import print_answer
from eagle3_gguf.cli.prompt_input import read_prompt
from eagle3_gguf.cli.sampling_options import SamplingOptions
from eagle3_gguf.cli.summary import summary
from eagle3_gguf.cli.template_options import ReasoningOptions, warn_if_reasoning_is_fixed


@with_flag_groups
def generate(
    *,
    prompt: Annotated[
        str | None, Argument(help="The prompt. Text on standard input goes in front of it, or stands alone.")
    ] = None,
    prompt_flag: Annotated[
        str | None, Option("-p", "--prompt", metavar="TEXT", help="The prompt, as a flag.")
    ] = None,
    file: Annotated[Path | None, Option("-f", "--file", help="Read the prompt from this file.")] = None,
    engine_options: options.EngineOptions,
    template: ReasoningOptions,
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
    """Answer one prompt. The answer streams to standard output, and any reasoning to standard error."""
    if show_drafts and as_json:
        raise Eagle3Error("--show-drafts colours the text, which --json replaces. Drop one of them.")
    if (variables := template.variables()) and raw:
        raise Eagle3Error(
            "--reasoning and --chat-template-kwargs need the chat template, which --raw turns off. Drop one."
        )
    if prompt and not engine_options.model and prompt.lower().endswith(".gguf") and os.path.isfile(prompt):
        raise Eagle3Error(f"{prompt} would be the prompt. Give a model with -m, or such a prompt with -p.")
    text = read_prompt(prompt, prompt_flag, file)
    with eagle3_gguf.Engine(**asdict(engine_options)) as engine:
        warn_if_reasoning_is_fixed(engine, variables)
        request = {"system": system, "raw": raw, **sampling.generate_arguments(engine)}
        request |= {} if raw else template.generate_arguments()
        if as_json:
            print(json.dumps(asdict(engine.generate(text, **request))), flush=True)
        elif result := print_answer(engine.stream(text, **request), show_drafts=show_drafts):
            print(summary(result, engine.ctx_size), file=sys.stderr)
