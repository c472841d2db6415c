"""Loads a target and its drafter, and wires them into a decoder."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass

from eagle3_convert.errors import Eagle3Error
from eagle3_gguf.decoding.loop import Decoder
from eagle3_gguf.decoding.planner import ChainPlanner
from eagle3_gguf.decoding.scheduler import Capacity
from eagle3_gguf.decoding.verify import Target
from eagle3_gguf.drafters.eagle3 import Eagle3Drafter
from eagle3_gguf.kernels.backend import ATTENTION_CHUNK, LIBRARIES
from eagle3_gguf.kernels.variants import source_stamp
from eagle3_gguf.llama import PINNED_VERSION, preflight
from eagle3_gguf.llama.context import MAX_LANES, Eagle3Context, TargetContext
from eagle3_gguf.llama.model import Model
from eagle3_gguf.memory import available_memory
from eagle3_gguf.models import Models, cache_folder
from eagle3_gguf.planning.costs import MAX_DEPTH, CostModel
from eagle3_gguf.planning.curve import MAX_PASS
from eagle3_gguf.planning.measuring import SavedCosts
from eagle3_gguf.planning.tree_planner import TreePlanner
from eagle3_gguf.settings import DEFAULT_CONTEXT, DEFAULT_DRAFT_WINDOW

TARGET_BATCH, MAX_TARGET_BATCH = 512, 4096
# How much of a prompt a pass reads while other sequences wait for their tokens.
CPU_SHARED_PIECE, GPU_SHARED_PIECE = 64, 256
# The drafter's graph fills a whole vocabulary of logits for every row, wanted or not.
DRAFTER_BATCH = 64
# A tree's leaves, and the nodes drafted at each depth. Each takes a lane, and a lane costs a little time.
CPU_LEAVES, CPU_WIDTH = 4, 3
GPU_LEAVES, GPU_WIDTH = 16, 6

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


def choose_context_size(model: Model, asked: int | None, contexts: int = 1) -> int:
    """None is a modest default, and 0 is the trained length. The cache must hold that many `contexts`."""
    size = min(model.trained_context, DEFAULT_CONTEXT) if asked is None else asked or model.trained_context
    # The system grants such a cache and then kills the process that fills it.
    if not model.offloaded and model.can_roll_back and contexts * size > DEFAULT_CONTEXT:
        needed, available = contexts * size * model.cache_bytes_per_token, available_memory()
        if needed > available:
            raise Eagle3Error(
                f"A context of {contexts * size} tokens needs about {needed / 1e9:.0f} GB, and "
                f"{available / 1e9:.0f} GB is available. Lower -c{' or -np' * (contexts > 1)}."
            )
    if size > model.trained_context:
        logger.warning(
            "The model was trained on %d tokens; past that its answers decay.", model.trained_context
        )
    return size


def choose_batch_size(asked: int | None, capacity: Capacity, chain: int) -> int:
    """Whatever is asked, a pass has room for every sequence's drafts and for a piece of a prompt."""
    least = max(capacity.slots, capacity.parallel * (chain + 1) + 2 * MAX_PASS)
    return max(min(asked or TARGET_BATCH, MAX_TARGET_BATCH), least)


def _make_parts(
    pair: Pair, *, context_size: int, drafts: int, leaves: int, width: int, window: int, threads: int,
    slots: int, batch_size: int, contexts: int | None, parallel: int | None,
) -> tuple[TargetContext, Eagle3Drafter | None]:  # fmt: skip
    """For trees of so many drafts and leaves, drafted `width` at a time. They close with their models.

    Of the `slots`, `parallel` run at once, in a cache that holds so many full `contexts`. None is all.
    """
    parallel = parallel or slots
    target = TargetContext(
        pair.target,
        cells=(contexts or slots) * context_size + parallel * drafts,
        lanes=slots * leaves,
        batch_size=batch_size,
        outputs=parallel * (drafts + 1),
        threads=threads,
        taps=preflight.drafter_taps(pair.drafter.header) if pair.drafter else (),
    )
    if pair.drafter is None:
        return target, None
    context = Eagle3Context(
        pair.drafter,
        target,
        cells=slots * (min(window, context_size) + max(drafts, width * MAX_DEPTH)),
        lanes=slots * width,
        batch_size=max(min(DRAFTER_BATCH, batch_size), slots * width),
        threads=threads,
    )
    return target, Eagle3Drafter(context, width=width, window=window)


def _shared_piece(pair: Pair) -> int:
    return GPU_SHARED_PIECE if pair.target.offloaded else CPU_SHARED_PIECE


def make_decoder(
    pair: Pair, *, context_size: int, depth: int, threads: int, slots: int = 1,
    batch_size: int = TARGET_BATCH, window: int = DEFAULT_DRAFT_WINDOW, contexts: int | None = None,
    parallel: int | None = None,
) -> Decoder:  # fmt: skip
    """For chains of a fixed depth, or with no drafter for plain decoding."""
    depth = depth if pair.drafter else 0
    target, drafter = _make_parts(
        pair, context_size=context_size, drafts=depth, leaves=1, width=1, window=window, threads=threads,
        slots=slots, batch_size=batch_size, contexts=contexts, parallel=parallel,
    )  # fmt: skip
    return Decoder(
        Target(target, slots), drafter, ChainPlanner(drafter, depth, batch_size, _shared_piece(pair))
    )


def make_tree_decoder(
    pair: Pair, costs: CostModel, *, context_size: int, threads: int, slots: int = 1,
    window: int = DEFAULT_DRAFT_WINDOW, lookup: bool = True, branches: bool = True,
    batch_size: int = TARGET_BATCH, contexts: int | None = None, parallel: int | None = None,
) -> Decoder:  # fmt: skip
    """For drafts sized by `costs`."""
    leaves, width = (GPU_LEAVES, GPU_WIDTH) if pair.target.offloaded else (CPU_LEAVES, CPU_WIDTH)
    leaves = min(leaves, min(MAX_LANES, batch_size) // slots) if branches and pair.drafter else 1
    width = min(width, leaves)
    target, drafter = _make_parts(
        pair, context_size=context_size, drafts=MAX_PASS - 1, leaves=leaves, width=width, window=window,
        threads=threads, slots=slots, batch_size=batch_size, contexts=contexts, parallel=parallel,
    )  # fmt: skip
    # Only there can the answer be plain decoding's to the bit, so only there is the order worth its cost.
    in_order = pair.target.kernels is not None
    run = ATTENTION_CHUNK if in_order else None
    planner = TreePlanner(
        drafter,
        costs,
        lookup=lookup,
        leaves=leaves,
        batch_size=batch_size,
        run=run,
        shared_piece=_shared_piece(pair),
    )
    return Decoder(Target(target, slots, in_order=in_order), drafter, planner)


def saved_costs(pair: Pair, threads: int, gpu_layers: int) -> SavedCosts:
    """Filed under everything that the costs depend on. Fine-tunes of one model share them."""
    models = [model for model in (pair.target, pair.drafter) if model]
    shapes = [
        (name, each.type, each.shape) for model in models for name, each in model.header.tensors.items()
    ]
    kernels = pair.target.kernels and (pair.target.kernels.name, source_stamp(LIBRARIES / "src"))
    offload = gpu_layers if pair.target.offloaded else 0
    identity = (shapes, kernels, threads, offload, PINNED_VERSION, pair.target.device)
    return SavedCosts(cache_folder() / "costs", repr(identity))
