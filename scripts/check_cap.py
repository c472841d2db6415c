"""Serves the default model under a memory cap, fills its KV cache from four clients, and prints its peak.

It runs on Linux. The cap is `ulimit -d`, which needs no privileges. It counts memory that is reserved but
never used, and leaves out mapped files, so the peak resident memory is checked against it too.
"""

import argparse
import random
import resource
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from eagle3_gguf.system.memory import peak_memory

sys.path.append(str(Path(__file__).parents[1]))  # the checkout, for tests.support

from tests.support.serving import COMPLETIONS, start_server

_CLIENTS, _ANSWER = 4, 64


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--bytes", type=int, default=10**9)
    cap = parser.parse_args().bytes
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    with start_server() as server, ThreadPoolExecutor(_CLIENTS) as clients:
        context = server.call("/props")[1]["default_generation_settings"]["n_ctx"]
        prompts = [
            random.Random(seed).choices(range(3, 40_000), k=context - _ANSWER) for seed in range(_CLIENTS)
        ]
        bodies = [{"prompt": prompt, "max_tokens": _ANSWER, "ignore_eos": True} for prompt in prompts]
        statuses = [status for status, _ in clients.map(lambda body: server.call(COMPLETIONS, body), bodies)]
        peak = peak_memory(server.process.pid) or 0
    print(f"Context {context}, statuses {statuses}, peak {peak / 1e6:.0f} MB of {cap / 1e6:.0f}.")
    return 0 if set(statuses) == {200} and 0 < peak < cap else 1


if __name__ == "__main__":
    sys.exit(main())
