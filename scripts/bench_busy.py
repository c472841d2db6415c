"""Measures the speed of each number of threads while other programs keep some cores busy.

A steady program never sleeps. A bursty one works and sleeps in turn, for 20 ms on average, as an installer or
a browser does. The engines take turns on each prompt.
"""

import argparse
import subprocess
import sys
from contextlib import ExitStack
from functools import partial

from eagle3_gguf import Engine
from eagle3_gguf.bench.contenders import GREEDY, ask_engine, take_turns, tokenize_cases, tokens_per_second
from eagle3_gguf.bench.prompts import BUNDLED_PROMPTS
from eagle3_gguf.system.cpu import default_threads
from eagle3_gguf.text.prompt_files import read_prompts

PROGRAMS = {
    "steady": "while True: pass",
    "bursty": """
import random, time
while True:
    end = time.monotonic() + random.expovariate(50)
    while time.monotonic() < end: pass
    time.sleep(random.expovariate(50))
""",
}
LOADS = [(0, "steady"), (1, "steady"), (2, "steady"), (1, "bursty"), (2, "bursty")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("-m", "--model")
    parser.add_argument("-n", "--max-tokens", type=int, default=64)
    options = parser.parse_args()
    default = default_threads()
    with ExitStack() as stack:
        counts = sorted({1, max(default // 2, 1), max(default - 1, 1), default})
        engines = {
            f"-t {n}": stack.enter_context(Engine(options.model, threads=n, ctx_size=1024)) for n in counts
        }
        prompts = tokenize_cases(engines["-t 1"], read_prompts(BUNDLED_PROMPTS), options.max_tokens)
        contenders = {name: partial(ask_engine, engine, GREEDY) for name, engine in engines.items()}
        for count, kind in LOADS:
            with ExitStack() as running:
                for _ in range(count):
                    process = running.enter_context(subprocess.Popen([sys.executable, "-c", PROGRAMS[kind]]))
                    running.callback(process.kill)
                turns = list(take_turns(dict(contenders), prompts, options.max_tokens))
            speed = {name: tokens_per_second([each[name] for each in turns]) or 0 for name in engines}
            others = max((each for name, each in speed.items() if name != f"-t {default}"), default=0)
            figures = ", ".join(f"{each:.1f} tok/s with {name}" for name, each in speed.items())
            ratio = (
                f"; the default is {speed[f'-t {default}'] / others:.2f} times the best other"
                if others
                else ""
            )
            print(f"{count} {kind}: {figures}{ratio}", flush=True)


if __name__ == "__main__":
    main()
