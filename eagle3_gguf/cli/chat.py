"""Defines the `eagle3-gguf chat` command."""

from dataclasses import asdict, replace
from functools import partial
from typing import Annotated

from typer import Argument

import eagle3_gguf
from eagle3_convert.errors import Eagle3Error
from eagle3_gguf.cli import options
from eagle3_gguf.cli.flag_groups import with_flag_groups
from eagle3_gguf.cli.sampling_options import SamplingOptions
from eagle3_gguf.cli.summary import summary
from eagle3_gguf.cli.template_options import ReasoningOptions, warn_if_reasoning_is_fixed
from eagle3_gguf.cli.terminal_chat.conversation import Conversation


@with_flag_groups
def chat(
    *,
    target: Annotated[str | None, Argument(metavar="MODEL", help="The target, as for -m.")] = None,
    engine_options: options.EngineOptions,
    template: ReasoningOptions,
    sampling: SamplingOptions,
    system: options.System = None,
) -> None:
    """Talk with a model in the terminal. Type /help there for its commands."""
    # The terminal's libraries would slow the start of every other command.
    from eagle3_gguf.cli.terminal_chat.terminal import run_chat

    if target is not None:
        if engine_options.model is not None:
            raise Eagle3Error("A model is given twice. Give it as the argument, or with -m or -hf.")
        engine_options = replace(engine_options, model=target)
    reasoning = template.generate_arguments()
    with eagle3_gguf.Engine(**asdict(engine_options)) as engine:
        warn_if_reasoning_is_fixed(engine, template.variables())
        conversation = Conversation(engine, system, **sampling.generate_arguments(engine), **reasoning)
        run_chat(conversation, partial(summary, ctx_size=engine.ctx_size))
