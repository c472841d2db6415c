"""Races a target with its default drafter against `--no-draft` and llama-server, and prints a table row.

`bench --peer` searches widely for llama-server's best flags, which takes an hour for a 3B model on two cores.
Here a quarter of the prompts decide among three or five settings that such searches often choose.
"""

import argparse
import logging
import sys
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from eagle3_gguf import Engine
from eagle3_gguf.bench.contenders import (
    SEED,
    Flags,
    make_contenders,
    run_contenders,
    start_peer_contender,
    tokenize_cases,
)
from eagle3_gguf.bench.plot import plot_benchmark
from eagle3_gguf.bench.prompts import BUNDLED_PROMPTS
from eagle3_gguf.bench.report import summarise
from eagle3_gguf.bench.tuning import fastest
from eagle3_gguf.config.sampling import Sampling
from eagle3_gguf.text.prompt_files import PromptCase, read_prompts
from markdown_table import print_header, print_row

_TUNING_PROMPTS = slice(None, None, 4)
_NGRAMS = "--spec-type ngram-simple --spec-ngram-simple-size-n 6 --spec-ngram-simple-size-m 15"
_DRAFTS = "--spec-draft-n-max 3 --spec-draft-p-min"
_HEADINGS = (
    "Target", "Tok/s", "Over llama-server", "The same with prefill", "Over `--no-draft`",
    "The same with prefill", "Acceptance length", "Same text", "llama-server's setting",
)  # fmt: skip


def peer_settings(ours: Engine) -> dict[Flags, str]:
    """Returns the flags that llama-server is tried with, and a short name for each set."""
    settings = {"-fa off": "`-fa off`", "-fa on": "`-fa on`", f"-fa off {_NGRAMS}": "n-grams"}
    for p_min in (0.5, 0.8) if ours.peer_draft_type else ():
        settings[f"-fa off --spec-type {ours.peer_draft_type} {_DRAFTS} {p_min}"] = f"drafter, p-min {p_min}"
    return {tuple(flags.split()): name for flags, name in settings.items()}


def with_system_message(case: PromptCase, system: str) -> PromptCase:
    chat = [{"role": "user", "content": case.prompt}] if isinstance(case.prompt, str) else case.prompt
    return replace(case, prompt=[{"role": "system", "content": system}, *chat])


def cells_of(report: dict[str, Any]) -> list[str]:
    overall = report["overall"]
    by_task = [task["speed_over_peer_best"] for task in report["tasks"].values()]
    by_task = [ratio for ratio in by_task if ratio is not None]  # An answer of one token has no speed.
    return [
        f"{overall['ours']['tokens_per_second']:.1f}",
        f"{overall['speed_over_peer_best']:.2f}× ({min(by_task):.1f}–{max(by_task):.1f})",
        f"{overall['speed_over_peer_best_with_prefill']:.2f}×",
        f"{overall['speed_over_plain']:.2f}×",
        f"{overall['speed_over_plain_with_prefill']:.2f}×",
        f"{overall['ours']['acceptance_length']:.2f}",
        f"{overall['ours']['same_as_plain']} of {overall['prompts']}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--peer", required=True, help="the path of llama-server")
    parser.add_argument("--name", help="the row's name")
    parser.add_argument("--prompts", type=Path, default=BUNDLED_PROMPTS)
    parser.add_argument("--system", help="a system message, such as /no_think")
    parser.add_argument("--temp", type=float, default=0)
    parser.add_argument("-n", "--max-tokens", type=int, default=128)
    parser.add_argument("--plot", type=Path, help="draw the speed by task here (needs matplotlib)")
    given = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("eagle3_gguf").setLevel(logging.INFO)
    cases, sampling = read_prompts(given.prompts), Sampling(given.temp, seed=SEED)
    if given.system:
        cases = [with_system_message(case, given.system) for case in cases]
    with ExitStack() as stack:
        ours = stack.enter_context(Engine(given.model, ctx_size=2048))
        plain = stack.enter_context(Engine(given.model, ctx_size=2048, no_draft=True))
        start, settings = partial(start_peer_contender, given.peer, ours, sampling), peer_settings(ours)
        sample = tokenize_cases(ours, cases[_TUNING_PROMPTS], given.max_tokens)
        flags = fastest(start, list(settings), sample, max(given.max_tokens // 2, 2))
        contenders = make_contenders(ours, plain, None, stack, sampling) | {"peer_tuned": start(flags, stack)}
        runs = run_contenders(ours, contenders, cases, given.max_tokens)
        report = summarise(ours, runs, given.max_tokens, sampling, flags)
    name = given.name or report["settings"]["model"]
    print(report["settings"], file=sys.stderr)
    print_header(*_HEADINGS)
    print_row(name, *cells_of(report), settings[flags])
    if given.plot:
        plot_benchmark(report | {"settings": report["settings"] | {"model": name}}, given.plot)


if __name__ == "__main__":
    main()
