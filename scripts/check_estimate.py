"""Compares the memory that an engine was estimated to take with what it takes once its context is full.

It runs one engine on the CPU, and measures how much the peak resident memory of this process grows.
"""

import argparse
import json
import os
import sys

import numpy as np
import psutil

from eagle3_gguf import Engine
from eagle3_gguf.config.sampling import Sampling
from eagle3_gguf.loading.sources import ModelSources
from eagle3_gguf.system.memory import peak_memory

_ANSWER = 48


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "arguments", type=json.loads, help="""Engine's arguments, as JSON: '{"ctx_size": 2048}'"""
    )
    arguments = parser.parse_args().arguments
    ModelSources.locate(arguments.get("model"), arguments.get("draft"), no_draft=False).target_file()
    before = psutil.Process().memory_info().rss
    with Engine(**arguments) as engine:
        random, size = np.random.default_rng(0), engine.ctx_size - _ANSWER
        prompts = random.integers(3, engine.prompter.model.vocabulary_size, (engine.parallel, size)).tolist()
        sequences = [
            engine.prompter.start(each, Sampling(seed=1), _ANSWER, None, cache_prompt=False)
            for each in prompts
        ]
        while waiting := [each for each in sequences if not each.ended]:
            engine.advance(waiting)
        measured, estimated = (peak_memory(os.getpid()) or 0) - before, sum(engine.fit.footprint.values())
    json.dump(
        {"estimated_mb": estimated / 1e6, "measured_mb": measured / 1e6, "ratio": estimated / measured},
        sys.stdout,
    )
    print()


if __name__ == "__main__":
    main()
