"""Records the logits behind every draft of the real round loop, and compares them with the reference."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

import numpy as np
import torch

from eagle3_gguf.config.sampling import Sampling
from eagle3_gguf.decoding.sequence import TokenSequence
from eagle3_gguf.decoding.stopping import StoppingText
from eagle3_gguf.drafters.eagle3.drafter import Eagle3Drafter
from eagle3_gguf.drafters.protocol import Guesses
from eagle3_gguf.llama.batch import Rows
from eagle3_gguf.loading.layout import DeviceLayout
from eagle3_gguf.loading.sizing import TARGET_BATCH
from eagle3_gguf.reference.eagle3 import Eagle3Reference
from tests.support.decoders import build_chain_decoder, open_models

DEPTH = 4


@dataclass(frozen=True)
class Trace:
    """One greedy answer, with the drafter's logits in each of its rounds."""

    tokens: list[int]  # the prompt and the answer
    drafts: dict[int, Rows]  # by the number of tokens before the draft: a row of logits for each depth


def trace_drafts(
    target: Path, drafter: Path, prompt: list[int], *, rounds: int = 6, gpu_layers: int = 0,
    batch_size: int = TARGET_BATCH, stock_kernels: bool = False, layout: DeviceLayout | None = None,
    graph: str | None = None,
) -> Trace:  # fmt: skip
    """Answers `prompt` greedily with chains of `DEPTH` drafts, for so many `rounds`."""
    with ExitStack() as stack:
        layout = layout or DeviceLayout(gpu_layers, gpu_layers)
        if graph:
            layout = replace(layout, draft_placement=replace(layout.draft_placement, draft_graph=graph))
        pair = open_models(target, drafter, stack, layout, stock_kernels=stock_kernels)
        size = len(prompt) + (rounds + 2) * (DEPTH + 1)
        decoder = build_chain_decoder(
            pair, context_size=size, depth=DEPTH, threads=1, batch_size=batch_size, draft_window=size
        )
        sequence = TokenSequence(pair.target, prompt, Sampling(temperature=0), StoppingText(), size)
        context = cast(Eagle3Drafter, decoder.drafter).context
        seen: dict[int, list[Rows]] = {}
        likeliest = context.likeliest

        def record(row: int) -> Guesses:
            seen.setdefault(len(sequence.tokens), []).append(context.logits(row))
            return likeliest(row)

        context.likeliest = record  # type: ignore[method-assign]
        while sequence.tally.rounds < rounds and sequence.finish_reason is None:
            decoder.step([sequence])
        return Trace(sequence.tokens, {length: np.array(rows) for length, rows in seen.items()})


def relative_error(actual: Rows, expected: Rows) -> float:
    """Returns the largest difference in standard deviations of `expected`, or infinity if masks differ."""
    allowed = np.isfinite(expected)
    if not np.array_equal(np.isfinite(actual), allowed):
        return float("inf")
    return float(np.abs(actual[allowed] - expected[allowed]).max() / expected[allowed].std())


def errors_by_depth(trace: Trace, reference: Eagle3Reference, features: Rows) -> list[float]:
    """Returns the worst error at each depth. `features` are the target's hidden states for `trace.tokens`."""
    errors = []
    for length, logits in trace.drafts.items():
        path = logits[:-1].argmax(axis=1).tolist()
        expected = reference.rollout(trace.tokens[:length], torch.from_numpy(features[: length - 1]), path)
        errors.append([relative_error(*rows) for rows in zip(logits, expected.numpy(), strict=True)])
    return [float(error) for error in np.max(errors, axis=0)]
