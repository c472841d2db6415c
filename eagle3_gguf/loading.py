"""Loads a target and its drafter, and wires them into a decoder."""

import os
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from eagle3_convert.gguf_header import read_header
from eagle3_convert.target_facts import TargetFacts
from eagle3_gguf.decoding.loop import Decoder
from eagle3_gguf.decoding.planner import ChainPlanner
from eagle3_gguf.decoding.verify import Target
from eagle3_gguf.drafters.kind import Sizes
from eagle3_gguf.drafters.kinds import drafts_for_itself, kind_of
from eagle3_gguf.drafters.protocol import Drafter, Reach
from eagle3_gguf.kernels.backend import ATTENTION_CHUNK, LIBRARIES
from eagle3_gguf.kernels.variants import source_stamp
from eagle3_gguf.llama import PINNED_VERSION
from eagle3_gguf.llama.base_context import MAX_LANES
from eagle3_gguf.llama.context import TargetContext
from eagle3_gguf.llama.model import Model
from eagle3_gguf.models import Models, cache_folder
from eagle3_gguf.planning.costs import CostModel
from eagle3_gguf.planning.curve import MAX_PASS
from eagle3_gguf.planning.measuring import SavedCosts
from eagle3_gguf.planning.tree_planner import TreePlanner
from eagle3_gguf.settings import DEFAULT_DRAFT_WINDOW, MAX_INT32
from eagle3_gguf.sizing import TARGET_BATCH, most_in_a_chain_pass

# A recurrent target keeps a copy of its state for each draft that it can take back.
RECURRENT_DEPTH = 4
# How much of a prompt a pass reads while other sequences wait for their tokens.
CPU_SHARED_PIECE, GPU_SHARED_PIECE = 64, 256
# The drafter's graph fills a whole vocabulary of logits for every row, wanted or not.
DRAFTER_BATCH = 64
# A tree's leaves, and the nodes drafted at each depth. Each takes a lane, and a lane costs a little time.
CPU_LEAVES, CPU_WIDTH = 4, 3
GPU_LEAVES, GPU_WIDTH = 16, 6


@dataclass(frozen=True)
class Pair:
    target: Model
    drafter: Model | None
    small_cache: bool = False  # the target's layers with a sliding window keep only that

    @property
    def taps(self) -> list[int]:
        return kind_of(self.drafter).taps(self.drafter.header) if self.drafter else []


def load_pair(models: Models, gpu_layers: int, stack: ExitStack, *, stock_kernels: bool = False) -> Pair:
    """One file given as both is loaded once, and then it drafts with its MTP head if it has one."""
    target_path, drafter_path = models.target_file(), models.drafter_file()
    is_shared = drafter_path is not None and os.path.samefile(target_path, drafter_path)
    with_head = is_shared and drafts_for_itself(read_header(target_path))
    load = partial(Model, gpu_layers=gpu_layers, stock_kernels=stock_kernels)
    target = stack.enter_context(load(target_path, with_head=with_head))
    if drafter_path is None:
        return Pair(target, None)
    drafter = target if is_shared else stack.enter_context(load(drafter_path))
    kind_of(drafter).check(TargetFacts.from_header(target.header), drafter.header)
    return Pair(target, drafter)


def make_drafter(
    model: Model, target: TargetContext, *, slots: int, positions: int, drafts: int, window: int,
    threads: int, width: int = 1, batch_size: int = DRAFTER_BATCH, in_all: int = MAX_INT32,
) -> Drafter:  # fmt: skip
    """For so many settled `positions` in each slot and `in_all`, and paths of so many `drafts`."""
    sizes = Sizes(
        slots, min(slots * positions, in_all), window, threads, min(DRAFTER_BATCH, batch_size), width, drafts
    )
    return kind_of(model).make(model, target, sizes)


def _make_parts(
    pair: Pair, *, context_size: int, drafts: int, leaves: int, width: int, window: int, threads: int,
    slots: int, batch_size: int, contexts: int | None, parallel: int | None, undo_depth: int, depth: int,
) -> tuple[TargetContext, Drafter | None]:  # fmt: skip
    """For trees of so many drafts and leaves, drafted `width` at a time to that `depth`.
    They close with their models.

    Of the `slots`, `parallel` run at once, in a cache that holds so many full `contexts`. None is all.
    """
    parallel, settled = parallel or slots, (contexts or slots) * context_size
    target = TargetContext(
        pair.target,
        cells=settled + parallel * drafts,
        lanes=slots * leaves,
        batch_size=batch_size,
        outputs=parallel * (drafts + 1),
        threads=threads,
        taps=pair.taps,
        undo_depth=0 if pair.target.can_roll_back else undo_depth,
        small_cache=pair.small_cache,
    )
    if pair.drafter is None:
        return target, None
    return target, make_drafter(
        pair.drafter, target, slots=slots, positions=min(window, context_size), drafts=depth, window=window,
        threads=threads, width=width, batch_size=batch_size, in_all=settled,
    )  # fmt: skip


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
        pair, context_size=context_size, drafts=most_in_a_chain_pass(pair.target, depth), leaves=1, width=1,
        window=window, threads=threads, slots=slots, batch_size=batch_size, contexts=contexts,
        parallel=parallel, undo_depth=depth, depth=depth,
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
    branches = branches and pair.target.can_roll_back and not pair.small_cache
    leaves = min(leaves, min(MAX_LANES, batch_size) // slots) if branches and pair.drafter else 1
    width = min(width, leaves, MAX_LANES // slots - 1)  # a sliding window takes one more
    reach = kind_of(pair.drafter).reach(pair.drafter) if pair.drafter else Reach()
    target, drafter = _make_parts(
        pair, context_size=context_size, drafts=MAX_PASS - 1, leaves=leaves, width=width, window=window,
        threads=threads, slots=slots, batch_size=batch_size, contexts=contexts, parallel=parallel,
        undo_depth=RECURRENT_DEPTH, depth=reach.depth,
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
        max_depth=MAX_PASS - 1 if pair.target.can_roll_back else RECURRENT_DEPTH,
        reach=reach,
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
