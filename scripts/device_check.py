"""Checks this machine's llama.cpp build on tiny generated models. Needs the torch extra and no download.

For the CPU, and for partial and full offload where the build has a GPU: the target's logits and taps must
match the CPU's, the drafter's logits must match the float32 reference at depths 1 to 4, and drafted text
must be the target's own. The exit status is 1 if anything fails.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

import tiny_models
from draft_trace import errors_by_depth, relative_error, trace_drafts
from eagle3_convert import convert_drafter, convert_target
from eagle3_gguf.llama.batch import Batch, Rows
from eagle3_gguf.llama.context import TargetContext
from eagle3_gguf.llama.library import has_gpu
from eagle3_gguf.llama.model import ALL_LAYERS, Model
from eagle3_gguf.reference.eagle3 import Eagle3Reference

TAPS = (2, 4, 5)
PROMPT = list(range(10, 110))  # longer than the drafter's batch
# In standard deviations of the logits. GPUs multiply in half precision; a miswired drafter is off by over 1.
TOLERANCE = 0.1


def _run_target(path: Path, tokens: list[int], gpu_layers: int) -> tuple[Rows, Rows]:
    with Model(path, gpu_layers) as model:
        context = TargetContext(model, cells=len(tokens), outputs=len(tokens), taps=TAPS)
        batch = Batch()
        batch.extend(tokens, 0, [0], output=True)
        context.decode(batch)
        rows = range(len(tokens))
        return np.array([context.logits(row) for row in rows]), context.features(rows)


def _drafters(model: tiny_models.Checkpoint) -> dict[str, tiny_models.Checkpoint]:
    return {
        "own reduced head": tiny_models.drafter(model),
        "borrowed head, partly accepted": tiny_models.good_drafter(model),
        "narrow, own embedding": tiny_models.drafter(model, embedding=True, hidden_size=32),
    }


def measure(folder: Path, placements: dict[str, int]) -> Iterator[tuple[str, float]]:
    """The name and the error of each check."""
    for family in ("llama", "qwen3"):
        model = tiny_models.target(qwen3=family == "qwen3")
        target, drafter = folder / "target.gguf", folder / "drafter.gguf"
        convert_target(model.save(folder / family), target, "f32")
        embedding, head = (
            torch.from_numpy(model.tensors[f"{name}.weight"]) for name in ("model.embed_tokens", "lm_head")
        )
        for name, checkpoint in _drafters(model).items():
            convert_drafter(saved := checkpoint.save(folder / "drafter"), target, drafter, "f32")
            reference = Eagle3Reference(saved, target_embedding=embedding, target_head=head)
            for place, gpu_layers in placements.items():
                label = f"{place}, {family}, {name}"
                trace = trace_drafts(target, drafter, PROMPT, rounds=10, gpu_layers=gpu_layers)
                logits, features = _run_target(target, trace.tokens, 0)
                if gpu_layers:
                    gpu_logits, gpu_features = _run_target(target, trace.tokens, gpu_layers)
                    yield f"{label}: logits against the CPU", relative_error(gpu_logits, logits)
                    yield f"{label}: taps against the CPU", relative_error(gpu_features, features)
                yield (
                    f"{label}: drafts against the reference",
                    max(errors_by_depth(trace, reference, features)),
                )
                # How far each emitted token is from the CPU's first choice: nothing, or a near-tie.
                answer = enumerate(trace.tokens[len(PROMPT) :], len(PROMPT) - 1)
                shortfall = max(logits[row].max() - logits[row, token] for row, token in answer)
                yield f"{label}: text against the CPU", float(shortfall / logits.std())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--require-gpu", action="store_true", help="fail if the build has no GPU")
    require_gpu = parser.parse_args().require_gpu
    placements = {"CPU": 0} | ({"GPU in part": 4, "GPU": ALL_LAYERS} if has_gpu() else {})
    passed = []
    with tempfile.TemporaryDirectory() as folder:
        for name, error in measure(Path(folder), placements):
            passed.append(error < TOLERANCE)
            print(f"{'ok  ' if passed[-1] else 'FAIL'} {error:8.5f}  {name}", flush=True)
    print(f"{sum(passed)} of {len(passed)} checks are within {TOLERANCE}.")
    if not has_gpu():
        print("This build of llama-cpp-python sees no GPU, so only the CPU was checked.")
    return 0 if all(passed) and (has_gpu() or not require_gpu) else 1


if __name__ == "__main__":
    sys.exit(main())
