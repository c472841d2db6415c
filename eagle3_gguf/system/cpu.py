"""Chooses how many threads to compute with."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

MAX_THREADS = 512  # ggml's limit


def choose_threads(asked: int | None) -> int:
    return asked if asked and asked > 0 else default_threads()


def default_threads() -> int:
    """Returns one thread for each core that this process may use.

    Like llama.cpp, it leaves out hyper-threads and Apple's efficiency cores, which only make the others wait.
    A machine with up to four logical CPUs uses them all.
    """
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))
    cores = len(cpus)
    with suppress(OSError, ValueError, subprocess.SubprocessError):
        if sys.platform == "darwin":
            cores = int(
                subprocess.check_output(
                    ["sysctl", "-n", "hw.perflevel0.physicalcpu"], stderr=subprocess.DEVNULL
                )
            )
        else:
            topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings"
            cores = len({Path(topology.format(cpu)).read_text() for cpu in cpus})
    return min(max(cores, min(len(cpus), 4)), MAX_THREADS)
