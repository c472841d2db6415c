"""Defines the `eagle3-gguf bench` command."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

from eagle3_convert.errors import Eagle3Error
from eagle3_gguf.bench.contenders import SEED
from eagle3_gguf.bench.peer import find_server
from eagle3_gguf.bench.plot import check_plot, plot_benchmark
from eagle3_gguf.bench.prompts import BUNDLED_PROMPTS
from eagle3_gguf.bench.report import print_report
from eagle3_gguf.bench.run import run_benchmark
from eagle3_gguf.cli import options
from eagle3_gguf.cli.flag_groups import with_flag_groups
from eagle3_gguf.config.sampling import Sampling
from eagle3_gguf.text.prompt_files import read_prompts


@with_flag_groups
def bench(
    *,
    prompts: Annotated[
        Path | None, Option(help="JSON Lines, or text with one prompt a line. [default: 18 bundled prompts]")
    ] = None,
    peer: Annotated[
        str | None, Option(metavar="LLAMA_SERVER", help="Also run this llama-server, as the peer.")
    ] = None,
    max_tokens: Annotated[
        int, Option(*options.N_PREDICT_FLAG, min=2, help="The most tokens in an answer.")
    ] = 128,
    engine_options: options.EngineOptions,
    as_json: options.AsJson = False,
    temperature: options.Temperature = 0,
    tune_peer: Annotated[
        bool | None,
        Option(
            help="First search for the peer's fastest settings. [default: unless --chain is given]",
            show_default=False,
        ),
    ] = None,
    ablate: Annotated[
        bool, Option("--ablate", help="Also run without the kernels, the drafter, the tree and the lookup.")
    ] = False,
    plot: Annotated[
        Path | None,
        Option(metavar="FILE", help="Draw speed by task and acceptance by depth: PNG, SVG or PDF."),
    ] = None,
    peer_draft: Annotated[
        str | None,
        Option(metavar="MODEL", help="A small model that the peer's tuning also tries as its draft model."),
    ] = None,
    memory: Annotated[bool, Option(help="Also measure what the drafter adds to peak memory.")] = True,
) -> None:
    """Compare speed with plain decoding and llama-server."""
    sampling = Sampling(temperature, seed=SEED)
    tune_peer = engine_options.chain is None if tune_peer is None else tune_peer
    if peer_draft is not None and not (peer and tune_peer):
        raise Eagle3Error("--peer-draft is tried while the peer is tuned. Add --peer and --tune-peer.")
    if peer and engine_options.rpc:
        raise Eagle3Error("An RPC worker serves one program at a time. Drop --peer or --rpc.")
    cases = read_prompts(prompts or BUNDLED_PROMPTS)
    server = None if peer is None else find_server(peer)
    if plot:
        check_plot(plot)
    report = run_benchmark(
        asdict(engine_options),
        cases,
        max_tokens,
        sampling,
        server,
        tune_peer=tune_peer,
        peer_draft=peer_draft,
        ablate=ablate,
        memory=memory,
    )
    if as_json:
        print(json.dumps(report), flush=True)
    else:
        print_report(report)
    if plot:
        plot_benchmark(report, plot)
