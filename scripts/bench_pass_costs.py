"""Times passes over 1 to 64 tokens on a generated model of Llama 3.1 8B's shape, and prints them as JSON.

The model has random weights, and is offloaded if there is a GPU. Each pass follows 256 cached tokens, and
gives every token's likeliest successor, as the verification of a draft does. A pass is timed after others of
its own size, and also after one of another size, when llama.cpp builds its graph again. Each figure is a
median.
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

from gguf import GGMLQuantizationType as TensorType

from bench_kernels import SHORT, timed_pass
from bench_passes import Shape, write_model
from eagle3_gguf.llama.devices import local_gpus
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.llama.target_context import TargetContext
from eagle3_gguf.system.cpu import default_threads

SHAPES = {"8B": Shape(32, 4096, 14336, 32, 8, 128256), "tiny": Shape(2, 256, 512, 4, 2, 5120)}
COUNTS = range(1, 65)
_WARM_UP_PASSES = 2  # CUDA records a graph only once it has run unchanged.


def _time_size(context: TargetContext, count: int, repeats: int) -> dict[str, float]:
    def median_ms(seconds: list[float]) -> float:
        return round(1000 * statistics.median(seconds), 3)

    after_another = []
    for _ in range(repeats):
        timed_pass(context, count + 1)
        after_another.append(timed_pass(context, count))
    repeated = [timed_pass(context, count) for _ in range(_WARM_UP_PASSES + repeats)][_WARM_UP_PASSES:]
    return {"ms": median_ms(repeated), "ms_after_another_size": median_ms(after_another)}


def measure(path: Path, threads: int, repeats: int) -> dict[str, Any]:
    with LlamaModel(path) as model:
        context = TargetContext(model, cells=2 * SHORT, outputs=max(COUNTS) + 1, threads=threads)
        timed_pass(context, SHORT, outputs=False, keep=True)
        passes = {count: _time_size(context, count, repeats) for count in COUNTS}
        for each in passes.values():
            each["over_one_token"] = round(each["ms"] / passes[1]["ms"], 3)
        return {"device": model.device, "bytes": path.stat().st_size, "passes": passes}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("types", nargs="*", default=["Q4_K", "Q8_0"], help="default: Q4_K Q8_0")
    parser.add_argument("--shape", choices=SHAPES, default="8B")
    parser.add_argument("-t", "--threads", type=int, default=default_threads())
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--require-gpu", action="store_true", help="fail if the build has no GPU")
    options = parser.parse_args()
    if options.require_gpu and not local_gpus():
        sys.exit("This build of llama.cpp sees no GPU. `eagle3-gguf doctor` says more.")
    shape, found = SHAPES[options.shape], {}
    for name in options.types:
        with tempfile.TemporaryDirectory() as folder:
            write_model(path := Path(folder, "model.gguf"), TensorType[name], shape)
            found[name] = measure(path, options.threads, options.repeats)
    print(json.dumps({"shape": shape._asdict(), "types": found}))


if __name__ == "__main__":
    main()
