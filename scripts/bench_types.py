"""Compares us with llama-server on several model files, and prints a row of the manual's table for each.

llama-server runs plainly with flash attention on and off, and then with the best of these and a few drafting
settings, which `bench --peer` searches far more widely. The contenders take turns on each prompt.
"""

import argparse
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from eagle3_gguf import Engine
from eagle3_gguf.bench.contenders import (
    GREEDY,
    Contender,
    Flags,
    ask_engine,
    start_peer_contender,
    take_turns,
    tokenize_cases,
    tokens_per_second,
)
from eagle3_gguf.bench.prompts import BUNDLED_PROMPTS
from eagle3_gguf.text.prompt_files import PromptCase, read_prompts

NGRAMS = "--spec-type ngram-simple --spec-ngram-simple-size-n 6 --spec-ngram-simple-size-m 15"
DRAFTS = "--spec-draft-n-max 3 --spec-draft-p-min 0.8"


def measure(model: str, server: str, cases: list[PromptCase], max_tokens: int) -> str:
    with ExitStack() as stack:
        ours = stack.enter_context(Engine(model, ctx_size=2048))
        plain = stack.enter_context(Engine(ours.model_path, no_draft=True, ctx_size=2048))
        prompts = tokenize_cases(ours, cases, max_tokens)
        start = partial(start_peer_contender, server, ours, GREEDY)
        attention: dict[str, Flags] = {each: ("-fa", each) for each in ("on", "off")}
        peers = {name: start(flags, stack) for name, flags in attention.items()}
        heat = list(take_turns(peers, prompts[:2], max_tokens))
        faster = max(peers, key=lambda name: tokens_per_second([each[name] for each in heat]) or 0)
        drafting = f"--spec-type {ours.peer_draft_type} {DRAFTS}" if ours.peer_draft_type else NGRAMS
        contenders: dict[str, Contender] = {
            "ours": partial(ask_engine, ours, GREEDY),
            "plain": partial(ask_engine, plain, GREEDY),
            "peer": peers[faster],
            "drafting peer": start((*attention[faster], *drafting.split()), stack),
        }
        turns = list(take_turns(contenders, prompts, max_tokens))
    speed = {name: tokens_per_second([each[name] for each in turns]) or 0 for name in contenders}
    best = max(speed["peer"], speed["drafting peer"])
    prefill = {name: sum(each[name].prompt_seconds for each in turns) for name in contenders}
    same = sum(each["ours"].tokens == each["plain"].tokens for each in turns)
    return (
        f"| {Path(model).name} | {speed['ours']:.1f} | {speed['plain'] / speed['peer']:.2f}x "
        f"| {speed['ours'] / best:.2f}x | {prefill['peer'] / prefill['ours']:.2f}x | {same} of {len(turns)} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--peer", required=True, help="the path of llama-server")
    parser.add_argument("--prompts", type=Path, default=BUNDLED_PROMPTS)
    parser.add_argument("-n", "--max-tokens", type=int, default=128)
    options = parser.parse_args()
    print("| Target | Tok/s | `--no-draft` over its plain | Drafts over its best | Prefill | Same answers |")
    for model in options.models:
        print(measure(model, options.peer, read_prompts(options.prompts), options.max_tokens), flush=True)


if __name__ == "__main__":
    main()
