"""This module chooses an instruction set by timing its kernels, and checks them against llama.cpp's.

Every instruction set gives the same bits, so no timing can change a result.
"""

import logging
import math
import os
import threading
import time
from collections import Counter
from collections.abc import Collection
from contextlib import nullcontext
from dataclasses import dataclass
from enum import IntEnum
from functools import cache

import numpy as np
from gguf import GGMLQuantizationType as TensorType
from numpy.typing import NDArray

from eagle3_convert.readers.gguf_header import BLOCK_SIZES, GgufTensor
from eagle3_gguf.ggml import bindings
from eagle3_gguf.ggml.workbench import Workbench, workbench
from eagle3_gguf.kernels.backend import TYPES, Backend, Kernels, UnavailableError
from eagle3_gguf.kernels.codebooks import CODEBOOK_TYPES
from eagle3_gguf.process.llama_log import logging_call
from eagle3_gguf.system.memory import available_memory

_ROWS, _COLUMNS = 256, 1024
_TOKEN_COUNTS = (1, 4, 32)  # a plain step, a typical draft, and a prefill
_REPEATS = 8
_MAX_MEMORY_FRACTION = 0.8  # the fraction of the available memory that packed weights may take
_TOLERANCE = 0.05  # relative to the largest output, since the two sides quantise their inputs differently
_STOCK_WARNING = "Using llama.cpp's own CPU kernels, which are slower: %s."
_WRONG_RESULTS = "ours gave wrong results{}; reinstall eagle3-gguf with another compiler"

_lock = threading.Lock()
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trial:
    """The times and the results of a few matrix products with one weight type."""

    seconds: NDArray[np.float64]  # one time for each of `_TOKEN_COUNTS`
    output: NDArray[np.float32]


@cache
def trial(kernels: Kernels | None, kind: int) -> Trial:
    """Returns the best times of a few products on one thread. None selects llama.cpp's kernels."""
    block, block_bytes = BLOCK_SIZES[kind]
    random = np.random.default_rng(0)
    # Any two of these bytes make an ordinary half-precision float, wherever the type keeps its scales.
    blocks = random.integers(0x20, 0x3C, _ROWS * _COLUMNS // block * block_bytes, dtype=np.uint8)
    inputs = [random.normal(0.5, 1, (tokens, _COLUMNS)).astype(np.float32) for tokens in _TOKEN_COUNTS]
    buffer_types = [kernels.weights_type()] if kernels else bindings.cpu_buffer_types()
    device = kernels.backend.device if kernels else bindings.cpu_device()
    with (
        logging_call(),
        kernels.selected() if kernels else nullcontext(),
        workbench(device) as bench,
    ):
        rows = [bench.fill(bench.tensor(TensorType.F32, each.shape), each) for each in inputs]
        for buffer_type in buffer_types:
            weights = bench.tensor(kind, (_ROWS, _COLUMNS), buffer_type)
            products = [bench.operation("mul_mat", weights, each) for each in rows]
            if all(map(bench.supports, products)):
                break
        bench.fill(weights, blocks)
        seconds = np.array([_best_time(bench, bench.graph(product)) for product in products])
        return Trial(seconds, np.concatenate([bench.read(product).view(np.float32) for product in products]))


def _best_time(bench: Workbench, graph: int) -> float:
    best = math.inf
    for _ in range(_REPEATS):
        started = time.perf_counter()
        bench.run(graph)
        best = min(best, time.perf_counter() - started)
    return best


def _cost(kernels: Kernels, kind: int) -> float:
    """Returns the kernels' time relative to llama.cpp's.

    It is infinite if the results disagree, which a faulty compiler could cause.
    """
    ours, stock = trial(kernels, kind), trial(None, kind)
    agree = np.abs(ours.output - stock.output).max() <= _TOLERANCE * np.abs(stock.output).max()
    return float(np.mean(ours.seconds / stock.seconds)) if agree else math.inf


@cache
def _backend() -> Backend:
    return Backend()


def variants() -> dict[str, Kernels]:
    """Returns the kernels of every instruction set that this machine can run, by name."""
    with _lock, logging_call():
        return _backend().variants


def choose_kernels() -> Kernels:
    """Returns the fastest kernels, or those that `EAGLE3_GGUF_KERNELS` names. Raises `UnavailableError`."""
    candidates = variants()
    if name := os.environ.get("EAGLE3_GGUF_KERNELS"):
        if name not in candidates:
            raise UnavailableError(f"EAGLE3_GGUF_KERNELS is {name!r}, not one of {', '.join(candidates)}")
        candidates = {name: candidates[name]}
    costs = {
        each: _cost(each, TensorType.Q8_0) + _cost(each, TensorType.Q4_K) for each in candidates.values()
    }
    if min(costs.values()) == math.inf:
        raise UnavailableError(_WRONG_RESULTS.format(""))
    return min(costs, key=costs.__getitem__)


@cache
def fastest_kernels() -> Kernels | None:
    """Returns the kernels to use. If ours are unavailable, it logs the reason once and returns None."""
    try:
        return choose_kernels()
    except UnavailableError as error:
        logger.warning(_STOCK_WARNING, error)
        return None


def kernels_for(tensors: Collection[GgufTensor]) -> Kernels | None:
    """Returns the kernels for a model, or logs why ours cannot run it and returns None."""
    if (kernels := fastest_kernels()) is None:
        return None
    present = {tensor.type for tensor in tensors if len(tensor.shape) > 1}
    if wrong := [kind.name for kind in TYPES if kind in present and _cost(kernels, kind) == math.inf]:
        logger.warning(_STOCK_WARNING, _WRONG_RESULTS.format(" for " + ", ".join(wrong)))
        return None
    return kernels


def types_to_take(kernels: Kernels, tensors: Collection[GgufTensor]) -> list[IntEnum]:
    """Returns those of a model's weight types that are packed as it loads.

    A mapped file can be larger than memory and still run, and packed weights can't. So if they would not fit,
    the kernels pack each panel when they reach it, with the same results. The codebook types are the first to
    stay mapped, because they gain least from packing.
    """
    sizes: Counter[int] = Counter()
    for tensor in tensors:
        if len(tensor.shape) > 1:
            sizes[tensor.type] += tensor.end - tensor.offset
    room = _MAX_MEMORY_FRACTION * available_memory()
    present = [kind for kind in TYPES if sizes[kind]]
    if sum(sizes[kind] for kind in present) <= room:
        return present
    logger.warning(
        "There is not enough memory to repack the weights, so the %s kernels read the file, more slowly.",
        kernels.name,
    )
    tuned = [kind for kind in present if kind not in CODEBOOK_TYPES]
    return tuned if sum(sizes[kind] for kind in tuned) <= room else []
