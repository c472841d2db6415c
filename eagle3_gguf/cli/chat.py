"""`eagle3-gguf chat`"""

from dataclasses import asdict
from functools import partial
from typing import Any

import eagle3_gguf
from eagle3_gguf.cli import options
from eagle3_gguf.cli.device_flags import with_device_flags
from eagle3_gguf.cli.summary import summary
from eagle3_gguf.cli.terminal_chat.conversation import Conversation
from eagle3_gguf.config.limits import check_max_tokens
from eagle3_gguf.config.sampling import Sampling
from eagle3_gguf.decoding.stopping import StoppingText


@with_device_flags
def chat(
    model: options.Model = None,
    draft: options.Draft = None,
    ctx_size: options.ContextSize = None,
    threads: options.Threads = None,
    n_gpu_layers: options.GpuLayers = None,
    no_draft: options.NoDraft = False,
    chain: options.Chain = None,
    no_lookup: options.NoLookup = False,
    no_tree: options.NoTree = False,
    draft_window: options.DraftWindow = None,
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
    **devices: Any,
) -> None:
    """Talk with a model in the terminal."""
    from eagle3_gguf.cli.terminal_chat.terminal import (
        run_chat,  # its libraries would slow every other command's start
    )

    # Checked now, or they would fail every message in turn.
    sampling = Sampling(temperature, top_k, top_p, min_p, repeat_penalty, seed)
    check_max_tokens(max_tokens)
    StoppingText(stop or ())
    with eagle3_gguf.Engine(**options.engine_arguments(locals())) as engine:
        conversation = Conversation(engine, system, max_tokens=max_tokens, stop=stop, **asdict(sampling))
        run_chat(conversation, partial(summary, ctx_size=engine.ctx_size))
