"""Times drafting against plain decoding with the target spread over RPC workers, as latency is added.

Needs `python scripts/llama_source.py --server` and llama-cpp-python built with RPC.
"""

import argparse
import sys
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from eagle3_gguf import Engine
from eagle3_gguf.bench.contenders import GREEDY, TimedAnswer, ask_engine, tokenize_cases, tokens_per_second
from eagle3_gguf.bench.prompts import BUNDLED_PROMPTS
from eagle3_gguf.models.defaults import TARGET_OF_LONE_DRAFTER
from eagle3_gguf.system.cpu import default_threads
from eagle3_gguf.text.prompt_files import read_prompts

sys.path.append(str(Path(__file__).parents[1]))  # the checkout, for tests.support

from tests.support.rpc_workers import Relay, start_worker


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("-m", "--model", default=TARGET_OF_LONE_DRAFTER)
    parser.add_argument("--prompts", type=Path, default=BUNDLED_PROMPTS)
    parser.add_argument("--every", type=int, default=3, help="take one prompt in so many")
    parser.add_argument("-n", type=int, default=96)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument(
        "--latencies", type=float, nargs="+", default=[0, 2, 10, 30], help="round trips, in ms"
    )
    given = parser.parse_args()
    print("Added ms   Plain tok/s   Ours tok/s   Over plain   Round trips a token: plain, ours")
    for latency in given.latencies:
        with ExitStack() as stack:
            workers = [stack.enter_context(start_worker(default_threads())) for _ in range(given.workers)]
            relays = [stack.enter_context(closing(Relay(worker))) for worker in workers]
            start = partial(Engine, given.model, ctx_size=2048, rpc=list(map(str, relays)), threads=1)
            engines = [stack.enter_context(start(no_draft=no_draft)) for no_draft in (True, False)]
            prompts = tokenize_cases(engines[0], read_prompts(given.prompts)[:: given.every], given.n)
            for relay in relays:
                relay.round_trip_seconds = latency / 1000
            answers, trips = {engine: list[TimedAnswer]() for engine in engines}, dict.fromkeys(engines, 0)
            for number, prompt in enumerate([prompts[-1], *prompts]):  # the first lets the planner learn
                for engine in engines[:: 1 if number % 2 else -1]:
                    before = sum(relay.counts["round trips"] for relay in relays)
                    answer = ask_engine(engine, GREEDY, prompt, given.n)
                    if number:
                        answers[engine].append(answer)
                        trips[engine] += sum(relay.counts["round trips"] for relay in relays) - before
        plain, ours = (tokens_per_second(answers[engine]) or 0.0 for engine in engines)
        each = [trips[engine] / sum(len(answer.tokens) for answer in answers[engine]) for engine in engines]
        print(
            f"{latency:8g} {plain:13.1f} {ours:12.1f} {ours / plain:11.2f}x {each[0]:28.2f}, {each[1]:.2f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
