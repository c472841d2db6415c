"""The defaults and limits of the settings, and the functions that check a number against them."""

import numbers
from typing import Any

from eagle3_convert.errors import Eagle3Error
from eagle3_gguf.system.cpu import MAX_THREADS as MAX_THREADS

DEFAULT_DRAFT_WINDOW = 512
MIN_DRAFT_WINDOW = 64
DEFAULT_CONTEXT = 8192
MAX_CHAIN = 32
MAX_DEPTH = 8  # The planner asks a drafter for at most this many passes in a round.
MAX_PARALLEL = 64
AUTO_PARALLEL = -1
MAX_CONTEXT = 1 << 24
MAX_INT32 = (1 << 31) - 1
DEFAULT_TIMEOUT = 30.0  # The server waits this many seconds for a client to send or to read.
MAX_SEED = (1 << 32) - 1
OWN_GRAPH, LLAMA_CPP_GRAPH = DRAFT_GRAPHS = ("own", "llama.cpp")  # the values of --draft-graph
DEFAULT_CACHE_TYPE = "f16"
# These are llama.cpp's names for the types of a KV cache, with ggml's numbers for them.
CACHE_TYPES = {
    "f32": 0, "f16": 1, "bf16": 30, "f8_e4m3": 43, "q8_0": 8, "q4_0": 2, "q4_1": 3, "iq4_nl": 20, "q5_0": 6,
    "q5_1": 7,
}  # fmt: skip


def is_quantised(cache_type: str) -> bool:
    return "q" in cache_type


def check_range(name: str, value: Any, low: float, high: float) -> None:
    """Refuses a value outside the bounds. If they are integers, it must be one too."""
    kind, word = (numbers.Integral, "whole number") if isinstance(low, int) else (numbers.Real, "number")
    is_number: bool = isinstance(value, kind)
    if not (is_number and low <= value <= high):
        raise Eagle3Error(f"{name} is {value!r}. Give a {word} from {low} to {high}.")


def check_optional(name: str, value: int | None, low: int, high: int) -> None:
    if value is not None:
        check_range(name, value, low, high)


def check_max_tokens(value: int | None) -> None:
    check_optional("max_tokens (-n)", value, -1, MAX_INT32)
