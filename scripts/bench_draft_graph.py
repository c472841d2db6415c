"""Times a target's EAGLE-3 drafter on our graph and on llama.cpp's, in the same generated answers.

Two engines take turns at each prompt, and draft chains of a fixed length. Only the drafter's time is
counted, Python included. A round's first step also encodes and caches the positions that were accepted.
"""

import argparse
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

from eagle3_gguf import Engine
from eagle3_gguf.bench.prompts import BUNDLED_PROMPTS
from eagle3_gguf.config.limits import DRAFT_GRAPHS
from eagle3_gguf.drafters.stepping import SteppingDrafter
from eagle3_gguf.text.prompt_files import read_prompts

_STEPS = {"begin": "A round's first step", "deepen": "A later step"}


def timed(method: Callable[..., Any], seconds: list[float]) -> Callable[..., Any]:
    def wrapper(*arguments: Any) -> Any:
        started = time.perf_counter()
        result = method(*arguments)
        seconds.append(time.perf_counter() - started)
        return result

    return wrapper


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("-m", "--model", required=True)
    parser.add_argument("-md", "--draft")
    parser.add_argument("--prompts", type=Path, default=BUNDLED_PROMPTS)
    parser.add_argument("-n", "--max-tokens", type=int, default=64)
    parser.add_argument("--chain", type=int, default=3)
    given = parser.parse_args()
    seconds: dict[tuple[str, str], list[float]] = {
        (graph, step): [] for graph in DRAFT_GRAPHS for step in _STEPS
    }
    speeds: dict[str, list[float]] = {graph: [] for graph in DRAFT_GRAPHS}
    with ExitStack() as stack:
        engines = {
            graph: stack.enter_context(Engine(given.model, given.draft, chain=given.chain, draft_graph=graph))
            for graph in DRAFT_GRAPHS
        }
        for number, case in enumerate(read_prompts(given.prompts)):
            for graph in DRAFT_GRAPHS[:: (-1) ** number]:
                methods = {
                    step: timed(getattr(SteppingDrafter, step), seconds[graph, step]) for step in _STEPS
                }
                with patch.multiple(SteppingDrafter, **methods):
                    result = engines[graph].generate(case.prompt, max_tokens=given.max_tokens, temperature=0)
                speeds[graph].append(result.stats.tokens_per_second)
    for step, name in _STEPS.items():
        ours, theirs = (1000 * median(seconds[graph, step]) for graph in DRAFT_GRAPHS)
        print(f"{name}: {ours:.3f} ms on ours, and {theirs:.3f} ms on llama.cpp's ({ours / theirs:.2f}).")
    ratios = [ours / theirs for ours, theirs in zip(*speeds.values(), strict=True)]
    print(f"The median answer is {median(ratios):.3f} times as fast on ours.")


if __name__ == "__main__":
    main()
