"""Checked settings for sampling and for running a model."""

import numbers
import os
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from eagle3_convert.errors import Eagle3Error

DEFAULT_DRAFT_WINDOW = 512
MIN_DRAFT_WINDOW = 64
DEFAULT_CONTEXT = 8192
MAX_CHAIN = 32
MAX_DEPTH = 8  # of a drafter's passes in a planned round
MAX_PARALLEL = 64
AUTO_PARALLEL = -1
PENALTY_WINDOW = 64
MAX_CONTEXT = 1 << 24
MAX_THREADS = 512  # ggml's limit
MAX_INT32 = (1 << 31) - 1
MAX_SEED = (1 << 32) - 1
DEFAULT_CACHE_TYPE = "f16"
# llama.cpp's names, with ggml's numbers.
CACHE_TYPES = {
    "f32": 0, "f16": 1, "bf16": 30, "f8_e4m3": 43, "q8_0": 8, "q4_0": 2, "q4_1": 3, "iq4_nl": 20, "q5_0": 6,
    "q5_1": 7,
}  # fmt: skip
ENDING_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


def is_quantised(cache_type: str) -> bool:
    return "q" in cache_type


def check_range(name: str, value: Any, low: float, high: float) -> None:
    """Whole-number bounds ask for a whole number."""
    kind, word = (numbers.Integral, "whole number") if isinstance(low, int) else (numbers.Real, "number")
    is_number: bool = isinstance(value, kind)
    if not (is_number and low <= value <= high):
        raise Eagle3Error(f"{name} is {value!r}. Give a {word} from {low} to {high}.")


def check_optional(name: str, value: int | None, low: int, high: int) -> None:
    if value is not None:
        check_range(name, value, low, high)


def check_max_tokens(value: int | None) -> None:
    check_optional("max_tokens (-n)", value, -1, MAX_INT32)


@dataclass(frozen=True)
class Sampling:
    """llama.cpp's samplers, with its defaults."""

    temperature: float = 0.8
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    repeat_penalty: float = 1.0
    seed: int | None = None  # None and -1 draw a new one

    def __post_init__(self) -> None:
        check_range("The temperature (--temp)", self.temperature, 0.0, 1000.0)
        check_range("top_k (--top-k)", self.top_k, -1, MAX_INT32)
        check_range("top_p (--top-p)", self.top_p, 0.0, 1.0)
        check_range("min_p (--min-p)", self.min_p, 0.0, 1.0)
        check_range("repeat_penalty (--repeat-penalty)", self.repeat_penalty, 0.001, 1000.0)
        check_optional("The seed (--seed)", self.seed, -1, MAX_SEED)


@dataclass(frozen=True)
class FineSampling:
    """The samplers that only OpenAI-style requests can set. All are off by default."""

    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repeat_last_n: int = PENALTY_WINDOW  # the tokens that penalties count; -1 is all
    typical_p: float = 1.0
    mirostat: int = 0
    mirostat_tau: float = 5.0
    mirostat_eta: float = 0.1

    def __post_init__(self) -> None:
        check_range("frequency_penalty", self.frequency_penalty, -100.0, 100.0)
        check_range("presence_penalty", self.presence_penalty, -100.0, 100.0)
        check_range("repeat_last_n", self.repeat_last_n, -1, MAX_CONTEXT)
        check_range("typical_p", self.typical_p, 0.0, 1.0)
        check_range("mirostat", self.mirostat, 0, 2)
        check_range("mirostat_tau", self.mirostat_tau, 0.0, 100.0)
        check_range("mirostat_eta", self.mirostat_eta, 0.0, 10.0)


def choose_threads(asked: int | None) -> int:
    return asked if asked and asked > 0 else default_threads()


def default_threads() -> int:
    """One thread for each core that this process may use. Like llama.cpp, leave out hyper-threads and
    Apple's efficiency cores, which only make the others wait; but a small machine needs all it has."""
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
