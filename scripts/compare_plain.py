"""Answers prompts with and without drafts, and shows how close the call was wherever they part.

Both runs have the same seed, so they can part only where their logits differ. At the first such token this
measures the gap between the two choices in plain decoding's logits, and the total variation between the two
runs' distributions: the width of the band in which the same random draw can give different tokens.
"""

import argparse
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

from eagle3_gguf import Engine
from eagle3_gguf.bench.prompts import BUNDLED_PROMPTS
from eagle3_gguf.llama.batch import Rows
from eagle3_gguf.llama.context import Context
from eagle3_gguf.llama.sampler import Sampler
from eagle3_gguf.text.prompt_files import read_prompts


@dataclass(frozen=True)
class Comparison:
    """How two answers to one prompt differ. The module's docstring explains `gap` and `variation`."""

    same_tokens: int  # the length of their common prefix
    parted: bool
    rounding: float  # the largest difference of any logit, up to and at the parting
    gap: float = 0.0
    variation: float = 0.0


def _draws(engine: Engine, prompt: Any, options: dict[str, Any]) -> tuple[list[int], list[Rows]]:
    rows, draw = [], Sampler.draw

    def record(sampler: Sampler, context: Context, row: int) -> int:
        rows.append(context.logits(row))
        return draw(sampler, context, row)

    with patch.object(Sampler, "draw", record):
        return engine.generate(prompt, **options).tokens, rows


def _softmax(logits: Rows) -> Rows:
    weights: Rows = np.exp(logits - logits.max())
    return weights / np.float32(weights.sum())


def compare(drafting: Engine, plain: Engine, prompt: Any, **options: Any) -> Comparison:
    (ours, our_rows), (theirs, rows) = (_draws(engine, prompt, options) for engine in (drafting, plain))
    at = next((at for at, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), len(ours))
    rounding = max(float(np.abs(a - b).max()) for a, b in zip(our_rows[: at + 1], rows, strict=False))
    if at == len(ours):
        return Comparison(at, False, rounding)
    first, second = (_softmax(row[at] / (options["temperature"] or 1)) for row in (our_rows, rows))
    gap = abs(float(rows[at][theirs[at]] - rows[at][ours[at]]))
    return Comparison(at, True, rounding, gap, float(np.abs(first - second).sum() / 2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("-m", "--model")
    parser.add_argument("-md", "--model-draft")
    parser.add_argument("--prompts", type=Path, default=BUNDLED_PROMPTS)
    parser.add_argument("--temp", type=float, default=0.0)
    parser.add_argument("--stock-kernels", action="store_true")
    given = parser.parse_args()
    with (
        Engine(given.model, given.model_draft, stock_kernels=given.stock_kernels) as drafting,
        Engine(drafting.model_path, no_draft=True, stock_kernels=given.stock_kernels) as plain,
    ):
        results = [
            compare(drafting, plain, case.prompt, temperature=given.temp, seed=seed, max_tokens=128)
            for seed, case in enumerate(read_prompts(given.prompts))
        ]
    print("| `--temp` | Answers that differ | Largest gap | Largest variation | Largest change of a logit |")
    print("|---" * 5 + "|")
    gap, variation, rounding = np.max([(each.gap, each.variation, each.rounding) for each in results], axis=0)
    parted = f"{sum(each.parted for each in results)} of {len(results)}"
    print(f"| {given.temp:g} | {parted} | {gap:.2f} | {variation:.2f} | {rounding:.2g} |")


if __name__ == "__main__":
    main()
