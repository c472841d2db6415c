"""Times a pass with our CPU kernels and with llama.cpp's, side by side.

"Stock" is the faster of flash attention on and off, for each figure. The contenders take turns, and each
figure is a median. Run nothing else meanwhile.
"""

import argparse
import ctypes
import json
import multiprocessing
import statistics
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from eagle3_gguf.llama.batch import Batch
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.llama.target_context import TargetContext
from eagle3_gguf.loading.sources import ModelSources
from eagle3_gguf.process.library import lib
from eagle3_gguf.system.cpu import default_threads

sys.path.append(str(Path(__file__).parents[1]))  # the checkout, for tests.support

from tests.support.process_memory import resident_bytes

SHORT, LONG, PROMPT = 256, 4096, 512
CURVE = range(1, 17)
MODELS = [
    f"HuggingFaceTB/SmolLM2-{size}-Instruct:{kind}"
    for size in ("360M", "1.7B")
    for kind in ("Q8_0", "Q4_K_M")
]


def memory_bandwidth(threads: int) -> float:
    """Returns the bytes a second that all threads read from arrays far larger than any CPU cache."""
    arrays = [np.ones((1 << 30) // threads, np.uint8) for _ in range(threads)]
    seconds = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(9):
            started = time.perf_counter()
            list(pool.map(np.max, arrays))
            seconds.append(time.perf_counter() - started)
    return (1 << 30) / statistics.median(seconds)


def timed_pass(context: TargetContext, count: int, *, outputs: bool = True, keep: bool = False) -> float:
    start, batch = context.cached(0), Batch(top_k=1)
    batch.extend(np.random.default_rng(count).integers(100, 5000, count).tolist(), start, [0], output=outputs)
    batch.outputs[-1] = True
    started = time.perf_counter()
    context.decode(batch)
    context.wait()
    seconds = time.perf_counter() - started
    if not keep:
        context.truncate(0, start)
    return seconds


def take_turn(context: TargetContext, count: int, *, outputs: bool = True) -> float:
    """Times a pass after an untimed one, during which the last contender's threads stop spinning."""
    timed_pass(context, 1)
    return timed_pass(context, count, outputs=outputs)


def lengthen(context: TargetContext, length: int) -> None:
    """Fills the KV cache with copies of itself. Attention costs the same, and this saves a long prefill."""
    held, pointer = context.cached(0), context.pointer
    state = (ctypes.c_uint8 * lib.llama_state_seq_get_size(pointer, 0))()
    lib.llama_state_seq_get_data(pointer, state, len(state), 0)
    for start in range(held, length, held):
        if not lib.llama_state_seq_set_data(pointer, state, len(state), 1):
            raise RuntimeError("llama.cpp did not take its own state back")
        lib.llama_memory_seq_add(lib.llama_get_memory(pointer), 1, -1, -1, start)
        context.share(1, 0, start, start + held)
        context.truncate(1, 0)
    timed_pass(context, 1)  # applies the shifts


def race(
    contexts: dict[str, TargetContext], counts: Sequence[int], repeats: int, outputs: bool = True
) -> dict[str, Any]:
    """Returns the milliseconds of a pass on our kernels and on stock ones, by token count."""
    seconds: dict[tuple[str, int], list[float]] = {(name, count): [] for count in counts for name in contexts}
    for _ in range(repeats):
        for (name, count), seen in seconds.items():
            seen.append(take_turn(contexts[name], count, outputs=outputs))
    medians = {key: 1000 * statistics.median(seen) for key, seen in seconds.items()}
    return {
        "ours": {count: medians["ours", count] for count in counts},
        "stock": {
            count: min(medians[name, count] for name in contexts if name != "ours") for count in counts
        },
    }


def load_once(path: Path, stock: bool) -> tuple[float, float]:
    """Returns the seconds to load, and the resident megabytes after one pass. It needs a fresh process."""
    started = time.perf_counter()
    with LlamaModel(path, 0, stock_kernels=stock) as model:
        seconds = time.perf_counter() - started
        with TargetContext(model, cells=SHORT):
            return seconds, resident_bytes() / 1e6


def measure_loading(path: Path) -> dict[str, Any]:
    runs: dict[str, list[tuple[float, float]]] = {"ours": [], "stock": []}
    for _ in range(3):
        for name, seen in runs.items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                seen.append(pool.submit(load_once, path, name == "stock").result())
    return {
        name: dict(zip(("seconds", "megabytes"), np.median(seen, axis=0), strict=True))
        for name, seen in runs.items()
    }


def measure(argument: str, threads: int, repeats: int, curve: Sequence[int]) -> dict[str, Any]:
    path = ModelSources.locate(argument, None, no_draft=True).target_file()
    result: dict[str, Any] = {
        "model": argument,
        "bytes": path.stat().st_size,
        "loading": measure_loading(path),
    }
    with ExitStack() as stack:
        ours, stock = (
            stack.enter_context(LlamaModel(path, 0, stock_kernels=choice)) for choice in (False, True)
        )
        if ours.kernels is None:
            raise SystemExit("Our kernels are not available here, so there is nothing to compare.")
        contexts = {
            name: TargetContext(
                model, cells=LONG + 256, lanes=2, outputs=16, threads=threads, flash_attention=flash
            )
            for name, model, flash in (
                ("ours", ours, True),
                ("flash", stock, True),
                ("no flash", stock, False),
            )
        }
        result["prompt"] = race(contexts, [PROMPT], max(1, repeats // 3), outputs=False)
        for context in contexts.values():
            timed_pass(context, SHORT, outputs=False, keep=True)
        result["bandwidth"] = memory_bandwidth(threads)
        result["short"] = race(contexts, curve, repeats)
        for context in contexts.values():
            lengthen(context, LONG)
        result["long"] = race(contexts, [1, 4], repeats)
    return result


def describe(result: dict[str, Any]) -> str:
    def against(case: str, count: int) -> str:
        ours, stock = result[case]["ours"][count], result[case]["stock"][count]
        return f"{ours:8.1f} ms, stock {stock:8.1f}: {stock / ours:.2f}x"

    short, ours, stock = result["short"]["ours"], result["loading"]["ours"], result["loading"]["stock"]
    fraction = result["bytes"] / (short[1] / 1000) / result["bandwidth"]
    rate = result["bandwidth"] / 1e9
    extra = (ours["seconds"] - stock["seconds"]) / (result["bytes"] / 1e9)
    return f"""{result["model"]}
  1 token,  {SHORT:4} of context {against("short", 1)}; weights at {fraction:.0%} of {rate:.1f} GB/s
  4 tokens, {SHORT:4} of context {against("short", 4)}; {short[4] / short[1]:.2f} times our 1 token
  1 token,  {LONG:4} of context {against("long", 1)}
  4 tokens, {LONG:4} of context {against("long", 4)}
  {PROMPT}-token prompt          {against("prompt", PROMPT)}
  resident {ours["megabytes"]:.0f} MB, stock {stock["megabytes"]:.0f}; loading {extra:+.2f} s for each GB"""


def plot(results: list[dict[str, Any]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3.2 * len(results), 3.4), layout="constrained")
    for axes, result in zip(figure.subplots(1, len(results), squeeze=False)[0], results, strict=True):
        for name, label, colour in (("stock", "llama.cpp's kernels", "#888888"), ("ours", "ours", "#c8501e")):
            curve = result["short"][name]
            axes.plot(list(curve), list(curve.values()), marker=".", color=colour, label=label)
        axes.set(
            title=result["model"].rpartition("/")[2],
            xlabel="tokens in the pass",
            ylim=0,
            xticks=[1, 4, 8, 12, 16],
        )
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel(f"ms, after {SHORT} tokens")
    figure.axes[0].legend()
    figure.suptitle(title)
    figure.savefig(path, dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("-t", "--threads", type=int, default=default_threads())
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--plot", type=Path, help="draw the cost of 1 to 16 tokens here (needs matplotlib)")
    parser.add_argument("--cpu", default="this CPU", help="its name, for the plot")
    parser.add_argument("--json", type=Path, help="save every figure here")
    options = parser.parse_args()
    results = []
    for model in options.models:
        results.append(measure(model, options.threads, options.repeats, CURVE if options.plot else (1, 4)))
        print(describe(results[-1]), flush=True)
    if options.json:
        options.json.write_text(json.dumps(results))
    if options.plot:
        plot(results, f"{options.cpu}, {options.threads} threads", options.plot)


if __name__ == "__main__":
    main()
