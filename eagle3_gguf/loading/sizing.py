"""Chooses the sizes of the KV caches, the batches and the drafts."""

import logging
from dataclasses import dataclass, replace

from eagle3_gguf.config.engine_config import EngineConfig
from eagle3_gguf.config.limits import DEFAULT_CONTEXT, DEFAULT_DRAFT_WINDOW, MIN_DRAFT_WINDOW
from eagle3_gguf.decoding.planning.cost_curve import MAX_PASS
from eagle3_gguf.decoding.planning.plan import MAX_UNCOMPUTED
from eagle3_gguf.decoding.scheduler import Capacity
from eagle3_gguf.drafters.kind import DrafterSizes
from eagle3_gguf.drafters.protocol import DraftLimits, DraftModel
from eagle3_gguf.drafters.registry import kind_of
from eagle3_gguf.llama.kv_cache import MAX_LANES
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.llama.target_context import taps_needing_hook
from eagle3_gguf.loading.pair import ModelPair
from eagle3_gguf.system.memory import available_memory

TARGET_BATCH, MAX_TARGET_BATCH = 512, 4096
# A drafter's graph fills a whole vocabulary of logits for every row, wanted or not, so its batch is small.
DRAFTER_BATCH = 64
# A recurrent target keeps a copy of its state for each draft that it can roll back.
RECURRENT_DEPTH = 4
# These bound a tree's leaves, and the nodes drafted at each depth. Each takes a lane, which costs some time.
CPU_LEAVES, CPU_WIDTH = 4, 3
GPU_LEAVES, GPU_WIDTH = 16, 6

_BATCH_WITH_ALL_LOGITS = 128
_SPARE_STATES = 2

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class DraftShape:
    """The largest draft that one sequence may put into a pass."""

    tokens: int  # besides the root
    depth: int  # the most that the drafter is asked for
    undo_depth: int  # the drafts that a recurrent target must be able to roll back
    leaves: int = 1
    width: int = 1  # the most nodes that the drafter expands at one depth


@dataclass(frozen=True, kw_only=True)
class DecoderSizes:
    """Holds everything that the contexts of a target and of its drafter are sized by."""

    context_size: int
    threads: int
    capacity: Capacity
    shape: DraftShape
    batch_size: int = TARGET_BATCH
    draft_window: int = DEFAULT_DRAFT_WINDOW
    draft_fp8_cache: bool = False

    @property
    def committed_cells(self) -> int:
        """The cells of the target's KV cache, without those that are set aside for drafts."""
        return self.capacity.contexts * self.context_size

    def for_drafter(self) -> DrafterSizes:
        slots = self.capacity.slots
        return DrafterSizes(
            slots=slots,
            positions=min(slots * min(self.draft_window, self.context_size), self.committed_cells),
            window=self.draft_window,
            threads=self.threads,
            batch_size=min(DRAFTER_BATCH, self.batch_size),
            width=self.shape.width,
            depth=self.shape.depth,
            fp8_cache=self.draft_fp8_cache,
        )


def choose_sizes(pair: ModelPair, config: EngineConfig, context_size: int) -> DecoderSizes:
    capacity, chain = choose_capacity(pair.target, pair.taps, config.parallel), config.chain or 0
    batch_size = choose_batch_size(pair.target, pair.taps, config.batch_size, capacity, chain)
    if config.plans_trees(has_drafter=pair.drafter is not None):
        shape = tree_shape(pair, capacity.slots, batch_size, branches=not config.no_tree)
    else:
        shape = chain_shape(pair, chain)
    return DecoderSizes(
        context_size=context_size,
        threads=config.threads,
        capacity=capacity,
        shape=shape,
        batch_size=batch_size,
        draft_window=config.draft_window or choose_draft_window(pair.drafter),
        draft_fp8_cache=config.draft_fp8_cache,
    )


def chain_shape(pair: ModelPair, depth: int) -> DraftShape:
    """Returns the shape of chains of a fixed depth. With no drafter, that is plain decoding."""
    depth = depth if pair.drafter else 0
    return DraftShape(max_chain_tokens(pair.target, depth), depth, undo_depth=depth)


def tree_shape(pair: ModelPair, slots: int, batch_size: int, *, branches: bool) -> DraftShape:
    """Returns the shape of the planner's trees, which branch only where the KV cache can share cells."""
    leaves, width = (GPU_LEAVES, GPU_WIDTH) if pair.target.offloaded else (CPU_LEAVES, CPU_WIDTH)
    branches = branches and pair.target.can_roll_back and not pair.small_cache
    leaves = min(leaves, min(MAX_LANES, batch_size) // slots) if branches and pair.drafter else 1
    width = min(width, leaves, MAX_LANES // slots - 1)  # A drafter with a sliding window takes one more lane.
    return DraftShape(MAX_PASS - 1, draft_limits(pair).depth, RECURRENT_DEPTH, leaves, width)


def draft_limits(pair: ModelPair) -> DraftLimits:
    return kind_of(pair.drafter).reach(pair.drafter) if pair.drafter else DraftLimits()


def can_use_small_cache(model: LlamaModel) -> bool:
    """Returns whether the sliding-window layers could cache only their window.

    That is a last resort, because trees and shared prompts need the full KV cache.
    """
    return bool(model.sliding_window) and model.can_roll_back


def wants_small_cache(model: LlamaModel, cells: int) -> bool:
    """Returns whether a full KV cache would take over half the free memory of the devices, or of the host."""
    if not can_use_small_cache(model):
        return False
    free = sum(device.free for device in model.devices) if model.offloaded else available_memory()
    return cells * model.cache_bytes_per_token > free / 2


def wanted_context_size(model: LlamaModel, asked: int | None) -> int:
    """Returns the context size before it is fitted to memory. None is the default, 0 the trained length."""
    size = min(model.trained_context, DEFAULT_CONTEXT) if asked is None else asked or model.trained_context
    if size > model.trained_context:
        logger.warning(
            "The model was trained on %d tokens; past that its answers decay.", model.trained_context
        )
    return size


def choose_draft_window(drafter: DraftModel | None) -> int:
    return max(kind_of(drafter).window(drafter), MIN_DRAFT_WINDOW) if drafter else DEFAULT_DRAFT_WINDOW


def choose_capacity(model: LlamaModel, taps: list[int], parallel: int | None) -> Capacity:
    """Returns the capacity for -np, lowered for a recurrent model, which keeps a state for each slot."""
    capacity = Capacity.of(parallel)
    if model.can_roll_back:
        return capacity
    # llama.cpp reorders the rows of recurrent sequences, and the hidden-state hook cannot tell how.
    at_once = 1 if taps_needing_hook(model, taps) else capacity.parallel
    return replace(capacity, parallel=at_once, slots=min(capacity.slots, at_once + _SPARE_STATES))


def max_chain_tokens(model: LlamaModel, depth: int) -> int:
    """Returns the most tokens, besides the root, that one sequence puts into a pass with a chain.

    After a recurrent state has been restored, the accepted tokens are decoded again in the next pass.
    """
    return depth if model.can_roll_back or not depth else 2 * depth + MAX_UNCOMPUTED + 1


def choose_batch_size(
    model: LlamaModel, taps: list[int], asked: int | None, capacity: Capacity, chain: int
) -> int:
    """Returns a batch size that has room for every sequence's drafts and for a chunk of prefill."""
    lowest = max(capacity.slots, capacity.parallel * (max_chain_tokens(model, chain) + 1) + 2 * MAX_PASS)
    highest = _BATCH_WITH_ALL_LOGITS if model.layers in taps_needing_hook(model, taps) else MAX_TARGET_BATCH
    return max(min(asked or TARGET_BATCH, highest), lowest)
