"""Loads a target and its drafter, and wires them into a decoder."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass

from eagle3_convert.errors import Eagle3Error
from eagle3_gguf.decoding.loop import Decoder
from eagle3_gguf.decoding.planner import ChainPlanner
from eagle3_gguf.decoding.verify import Target
from eagle3_gguf.drafters.eagle3 import Eagle3Drafter
from eagle3_gguf.llama import preflight
from eagle3_gguf.llama.context import Eagle3Context, TargetContext
from eagle3_gguf.llama.model import Model
from eagle3_gguf.memory import available_memory
from eagle3_gguf.models import Models
from eagle3_gguf.settings import DEFAULT_CONTEXT

TARGET_BATCH = 512
# The drafter's graph fills a whole vocabulary of logits for every row, wanted or not.
DRAFTER_BATCH = 64

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Pair:
    target: Model
    drafter: Model | None


def load_pair(models: Models, gpu_layers: int, stack: ExitStack, *, stock_kernels: bool = False) -> Pair:
    target = stack.enter_context(Model(models.target_file(), gpu_layers, stock_kernels=stock_kernels))
    if models.drafter is not None and not target.can_roll_back:
        logger.warning(
            "%s (%s) keeps a recurrent state that can't roll back after a rejected draft, so it decodes "
            "plainly, without the drafter.",
            models.target.argument,
            target.header.architecture,
        )
        return Pair(target, None)
    if (drafter_path := models.drafter_file()) is None:
        return Pair(target, None)
    drafter = stack.enter_context(Model(drafter_path, gpu_layers, stock_kernels=stock_kernels))
    preflight.check_pair(target.header, drafter.header)
    return Pair(target, drafter)


def choose_context_size(model: Model, asked: int | None) -> int:
    """None is a modest default, and 0 is the length that the model was trained for."""
    size = min(model.trained_context, DEFAULT_CONTEXT) if asked is None else asked or model.trained_context
    # The system grants such a cache and then kills the process that fills it.
    if not model.offloaded and model.can_roll_back and size > DEFAULT_CONTEXT:
        needed, available = size * model.cache_bytes_per_token, available_memory()
        if needed > available:
            raise Eagle3Error(
                f"A context of {size} tokens needs about {needed / 1e9:.0f} GB, and "
                f"{available / 1e9:.0f} GB is available. Lower -c."
            )
    if size > model.trained_context:
        logger.warning(
            "The model was trained on %d tokens; past that its answers decay.", model.trained_context
        )
    return size


def make_decoder(
    pair: Pair, *, context_size: int, depth: int, threads: int, slots: int = 1, batch_size: int = TARGET_BATCH
) -> Decoder:
    """The contexts close with their models."""
    depth = depth if pair.drafter else 0
    cells = slots * (context_size + depth)
    target = TargetContext(
        pair.target,
        cells=cells,
        lanes=slots,
        batch_size=batch_size,
        outputs=slots * (depth + 1),
        threads=threads,
        taps=preflight.drafter_taps(pair.drafter.header) if pair.drafter else (),
    )
    drafter = None
    if pair.drafter:
        rows = min(DRAFTER_BATCH, batch_size)
        drafter = Eagle3Drafter(
            Eagle3Context(pair.drafter, target, cells=cells, lanes=slots, batch_size=rows, threads=threads)
        )
    return Decoder(Target(target, slots), drafter, ChainPlanner(drafter, depth, batch_size))
