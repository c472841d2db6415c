"""`eagle3-gguf bench`"""

import json
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

import eagle3_gguf
from eagle3_gguf.bench.peer import find_server
from eagle3_gguf.bench.prompts import BUNDLED_PROMPTS, read_prompts
from eagle3_gguf.bench.race import line_up, race
from eagle3_gguf.bench.report import print_report, summarise
from eagle3_gguf.cli import options


def bench(
    prompts: Annotated[
        Path | None, Option(help="JSON Lines, or text with one prompt a line. [default: 18 bundled prompts]")
    ] = None,
    peer: Annotated[str | None, Option(metavar="LLAMA_SERVER", help="Also run this llama-server.")] = None,
    max_tokens: Annotated[
        int, Option("-n", "--n-predict", min=2, help="The most tokens in an answer.")
    ] = 128,
    model: options.Model = None,
    draft: options.Draft = None,
    ctx_size: options.ContextSize = None,
    threads: options.Threads = None,
    n_gpu_layers: options.GpuLayers = None,
    no_draft: options.NoDraft = False,
    chain: options.Chain = None,
    stock_kernels: options.StockKernels = False,
    chat_template_file: options.TemplateFile = None,
    as_json: options.Json = False,
) -> None:
    """Compare greedy speed with plain decoding and llama-server."""
    cases = read_prompts(prompts or BUNDLED_PROMPTS)
    server = None if peer is None else find_server(peer)
    open_engine = partial(
        eagle3_gguf.Engine,
        ctx_size=ctx_size,
        threads=threads,
        n_gpu_layers=n_gpu_layers,
        stock_kernels=stock_kernels,
        chat_template_file=chat_template_file,
    )
    with ExitStack() as stack:
        ours = stack.enter_context(open_engine(model, draft, no_draft=no_draft, chain=chain))
        plain = stack.enter_context(open_engine(ours.model_path, no_draft=True))
        runs = race(ours, line_up(ours, plain, server, stack), cases, max_tokens)
    report = summarise(ours, runs, max_tokens)
    if as_json:
        print(json.dumps(report), flush=True)
    else:
        print_report(report)
