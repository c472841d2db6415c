"""Times the conversion of a drafter, ours and llama.cpp's in turn, and reports the peak memory of each."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))  # the checkout, for tests.support

from tests.support.llama_source import fetch_sources
from tests.support.process_memory import wait_for_peak


def measure(arguments: list[str]) -> tuple[float, float]:
    """Runs Python with these arguments, and returns its seconds and its peak megabytes."""
    started = time.perf_counter()
    child = subprocess.Popen(
        [sys.executable, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    peak = wait_for_peak(child)
    if child.returncode:
        sys.exit(f"This failed; run it to see why: python {' '.join(arguments)}")
    return time.perf_counter() - started, peak / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("drafter", help="a checkpoint folder")
    parser.add_argument("target", help="the folder of its target")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    theirs = str(fetch_sources() / "convert_hf_to_gguf.py")
    commands = {
        "eagle3-gguf": ["-m", "eagle3_gguf", "convert", options.drafter, "--target", options.target],
        "llama.cpp": [theirs, options.drafter, "--target-model-dir", options.target],
    }
    with tempfile.TemporaryDirectory() as folder:
        output = ["--outtype", "q8_0", "--outfile", os.path.join(folder, "drafter.gguf")]
        rounds = [
            [measure(command + output) for command in commands.values()] for _ in range(options.repeats)
        ]
    for name, runs in zip(commands, zip(*rounds, strict=True), strict=True):
        seconds, megabytes = zip(*runs, strict=True)
        print(f"{name:12} median {statistics.median(seconds):5.2f} s, peak {max(megabytes):4.0f} MB")


if __name__ == "__main__":
    main()
