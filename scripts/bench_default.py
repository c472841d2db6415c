"""Runs a target with its default drafter, with no drafts, and in llama-server with some given flags.

`bench --peer` searches for llama-server's best flags, which takes an hour for a 3B model on two cores. Here
the flags are given, and if there are several sets, a few prompts decide among them.
"""

import argparse
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from eagle3_gguf import Engine
from eagle3_gguf.bench.contenders import (
    SEED,
    make_contenders,
    run_contenders,
    start_peer_contender,
    tokenize_cases,
)
from eagle3_gguf.bench.prompts import BUNDLED_PROMPTS
from eagle3_gguf.bench.report import print_report, summarise
from eagle3_gguf.bench.tuning import fastest
from eagle3_gguf.config.sampling import Sampling
from eagle3_gguf.process import command_setup
from eagle3_gguf.text.prompt_files import read_prompts

_TUNING_PROMPTS, _TUNING_TOKENS = slice(None, None, 4), 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--peer", help="the path of llama-server")
    parser.add_argument("--peer-flags", action="append", help='such as --peer-flags="-fa off"; repeatable')
    parser.add_argument("--prompts", type=Path, default=BUNDLED_PROMPTS)
    parser.add_argument("--temp", type=float, default=0)
    parser.add_argument("-n", "--max-tokens", type=int, default=128)
    parser.add_argument("-c", "--ctx-size", type=int, default=2048)
    given = parser.parse_args()
    command_setup.set_up_output()
    cases, sampling, flags = read_prompts(given.prompts), Sampling(given.temp, seed=SEED), None
    with ExitStack() as stack:
        ours = stack.enter_context(Engine(given.model, ctx_size=given.ctx_size))
        plain = stack.enter_context(Engine(given.model, ctx_size=given.ctx_size, no_draft=True))
        contenders = make_contenders(ours, plain, None, stack, sampling)
        if given.peer:
            start = partial(start_peer_contender, given.peer, ours, sampling)
            sample = tokenize_cases(ours, cases[_TUNING_PROMPTS], _TUNING_TOKENS)
            entrants = [tuple(each.split()) for each in given.peer_flags or [""]]
            flags = fastest(start, entrants, sample, _TUNING_TOKENS)
            contenders["peer_tuned"] = start(flags, stack)
            print(f"llama-server's flags: {' '.join(flags)}")
        runs = run_contenders(ours, contenders, cases, given.max_tokens)
        print_report(summarise(ours, runs, given.max_tokens, sampling, flags))


if __name__ == "__main__":
    main()
