"""Converts and runs tiny block drafters, and compares their drafts with the float32 references."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray

from eagle3_convert import convert_drafter
from eagle3_convert.block.facts import BlockFacts
from eagle3_gguf.drafters.block.drafter import BlockDrafter
from eagle3_gguf.llama.batch import Rows
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.llama.target_context import TargetContext
from eagle3_gguf.loading.layout import DeviceLayout
from eagle3_gguf.reference.block import BlockReference
from eagle3_gguf.reference.block_folder import load_block_reference
from tests.support import tiny_blocks
from tests.support.decoders import build_drafter, open_model
from tests.support.tiny_models import Checkpoint

BUILDERS: dict[str, Callable[..., tiny_blocks.BlockCheckpoint]] = {
    "dflash": tiny_blocks.dflash,
    "sliding": partial(tiny_blocks.dflash, window=8, is_causal=False),
    "dspark": tiny_blocks.dspark,
    "speculators": partial(tiny_blocks.dspark, speculators=True),
    "v4": partial(tiny_blocks.deepseek, version="4"),
    "v4.1": partial(tiny_blocks.deepseek, version="4.1"),
}


class DraftedBlock(NamedTuple):
    """The inputs of one round, and what the drafter made of them."""

    features: Rows  # the target's hidden states at every position so far
    anchor: int
    tokens: list[int]
    scores: list[float]
    logits: Rows


def converted(
    checkpoint: tiny_blocks.BlockCheckpoint, target: Path, folder: Path, outtype: str = "f32"
) -> tuple[Path, Path]:
    """Saves and converts a checkpoint, and returns its folder and its GGUF."""
    convert_drafter(checkpoint.save(folder / "checkpoint"), target, folder / "drafter.gguf", outtype)
    return folder / "checkpoint", folder / "drafter.gguf"


def tables_of(model: Checkpoint) -> list[torch.Tensor]:
    """Returns a target's embedding and head."""
    return [torch.from_numpy(model.tensors[name]) for name in ("model.embed_tokens.weight", "lm_head.weight")]


def reference_of(folder: Path, model: Checkpoint) -> BlockReference:
    return load_block_reference(folder, *tables_of(model))


@contextmanager
def opened(
    target: Path, path: Path, *, stock_kernels: bool = False, slots: int = 2, drafts: int | None = None,
    window: int = 256, layout: DeviceLayout | None = None, **options: Any,
) -> Iterator[BlockDrafter]:  # fmt: skip
    """Opens the block drafter at `path`, with the target whose embedding and head it may borrow."""
    layout = layout or DeviceLayout()
    with (
        LlamaModel(
            target, layout.gpu_layers, placement=layout.target_placement, stock_kernels=stock_kernels
        ) as lender,
        open_model(
            path, layout.draft_gpu_layers, placement=layout.draft_placement, stock_kernels=stock_kernels
        ) as model,
    ):
        context, drafts = TargetContext(lender, cells=8), drafts or BlockFacts.read(model.header).most_drafts
        drafter = build_drafter(
            model, context, slots=slots, positions=window, drafts=drafts, window=window, threads=1, **options
        )
        yield cast(BlockDrafter, drafter)


def drive(
    drafter: BlockDrafter, gains: Sequence[int] = (3, 1, 4, 2, 1, 19, 1, 3), seed: int = 0, slot: int = 1
) -> list[DraftedBlock]:
    """Runs a round for each of `gains`. It commits that many positions, and a token that was not drafted."""
    random, context, rounds = np.random.default_rng(seed), drafter.context, list[DraftedBlock]()
    features = np.zeros((0, context.feature_width), np.float32)
    for count in gains:
        new = random.normal(size=(count, context.feature_width)).astype(np.float32)
        drafted = rounds[-1].tokens if rounds else []
        anchor = int(random.choice(np.setdiff1d(np.arange(3, 259), drafted)))
        drafter.observe(slot, [*(drafted * count or [5] * count)[: count - 1], anchor], new)
        features = np.concatenate([features, new])
        tree = drafter.propose({slot: drafter.depth})[slot]
        rows = range(context.facts.first_draft_row, context.facts.first_draft_row + drafter.depth)
        scores = (np.array(tree.scores[1:]) / tree.scores[:-1]).tolist()
        rounds.append(
            DraftedBlock(
                features, anchor, tree.tokens[1:], scores, np.array([context.logits(r) for r in rows])
            )
        )
    return rounds


def errors(reference: BlockReference, rounds: list[DraftedBlock]) -> NDArray[Any]:
    """Returns the errors of each drafted row: in its logits, in its score, and in its choice of token."""
    found: list[tuple[float, float, float]] = []
    for each in rounds:
        expected = reference.draft(
            torch.from_numpy(each.features), each.anchor, len(each.tokens), path=each.tokens
        )
        logits, known = expected.logits.numpy(), np.isfinite(each.logits)
        known |= np.isfinite(logits)  # so a token that only one of them has is infinitely far
        rows = np.arange(len(logits))
        scores = expected.confidences
        scores = expected.logits.softmax(-1)[rows, each.tokens] if scores is None else scores
        distances = np.abs(np.where(known, logits, 0) - np.where(known, each.logits, 0)).max(axis=1)
        found += zip(
            distances,
            np.abs(scores.numpy() - each.scores),
            logits.max(axis=1) - logits[rows, each.tokens],
            strict=True,
        )
    return np.array(found)
