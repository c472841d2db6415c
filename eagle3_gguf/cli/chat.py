"""Defines the `eagle3-gguf chat` command."""

from dataclasses import asdict
from functools import partial

import eagle3_gguf
from eagle3_gguf.cli import options
from eagle3_gguf.cli.flag_groups import with_flag_groups
from eagle3_gguf.cli.sampling_options import SamplingOptions
from eagle3_gguf.cli.summary import summary
from eagle3_gguf.cli.terminal_chat.conversation import Conversation


@with_flag_groups
def chat(
    *, engine_options: options.EngineOptions, sampling: SamplingOptions, system: options.System = None
) -> None:
    """Talk with a model in the terminal."""
    # The terminal's libraries would slow the start of every other command.
    from eagle3_gguf.cli.terminal_chat.terminal import run_chat

    with eagle3_gguf.Engine(**asdict(engine_options)) as engine:
        conversation = Conversation(engine, system, **sampling.generate_arguments(engine))
        run_chat(conversation, partial(summary, ctx_size=engine.ctx_size))
