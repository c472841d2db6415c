"""Chooses how many threads to compute with."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

MAX_THREADS = 512  # ggml's limit
_DEVICES = Path("/sys/devices")


def choose_threads(asked: int | None) -> int:
    return asked if asked and asked > 0 else default_threads()


def default_threads() -> int:
    """Returns one thread for each performance core that this process may use.

    Like llama.cpp, it leaves out hyper-threads, and Apple's and Intel's efficiency cores. It never leaves a
    process that has several logical CPUs with a single thread.
    """
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))
    cores = len(cpus)
    with suppress(OSError, ValueError, subprocess.SubprocessError):
        if sys.platform == "darwin":
            command = ["sysctl", "-n", "hw.perflevel0.physicalcpu"]
            cores = int(subprocess.check_output(command, stderr=subprocess.DEVNULL))
        elif sys.platform == "linux":
            cores = _performance_cores(cpus)
        else:
            cores = psutil.cpu_count(logical=False) or cores
    return min(max(cores, min(len(cpus), 2)), MAX_THREADS)


def _performance_cores(cpus: set[int]) -> int:
    """Counts the cores behind some of Linux's logical CPUs. Efficiency cores are a last resort."""
    if (listing := _DEVICES / "cpu_core/cpus").exists():  # Only Intel's hybrid CPUs have this list.
        ranges = [[int(end) for end in part.split("-")] for part in listing.read_text().split(",")]
        cpus = {cpu for cpu in cpus if any(ends[0] <= cpu <= ends[-1] for ends in ranges)} or cpus
    return len({(_DEVICES / f"system/cpu/cpu{cpu}/topology/thread_siblings").read_text() for cpu in cpus})
