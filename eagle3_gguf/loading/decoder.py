"""Loads a target and its drafter, and wires them into a decoder."""

from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace

from eagle3_gguf.config.limits import DEFAULT_DRAFT_WINDOW, MAX_INT32
from eagle3_gguf.decoding.loop import Decoder
from eagle3_gguf.decoding.planning.chain_planner import ChainPlanner
from eagle3_gguf.decoding.planning.cost_curve import MAX_PASS
from eagle3_gguf.decoding.planning.costs import CostModel
from eagle3_gguf.decoding.planning.saved_costs import SavedCosts
from eagle3_gguf.decoding.planning.tree_planner import TreePlanner
from eagle3_gguf.decoding.scheduler import Capacity
from eagle3_gguf.decoding.verify import Target
from eagle3_gguf.drafters.kind import DrafterSizes
from eagle3_gguf.drafters.protocol import Drafter, DraftLimits
from eagle3_gguf.drafters.registry import kind_of
from eagle3_gguf.kernels.backend import ATTENTION_CHUNK, LIBRARIES
from eagle3_gguf.kernels.variants import source_stamp
from eagle3_gguf.llama.context import MAX_LANES
from eagle3_gguf.llama.devices import HOST
from eagle3_gguf.llama.footprint import DRAFTER
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.llama.target_context import TargetContext
from eagle3_gguf.loading.layout import DeviceLayout
from eagle3_gguf.loading.pair import ModelFiles, ModelPair, open_pair
from eagle3_gguf.loading.sizing import (
    TARGET_BATCH,
    choose_batch_size,
    choose_capacity,
    choose_draft_window,
    most_in_a_chain_pass,
)
from eagle3_gguf.loading.sources import ModelSources
from eagle3_gguf.models.cache import cache_folder
from eagle3_gguf.process.pin import PINNED_VERSION

# A recurrent target keeps a copy of its state for each draft that it can take back.
RECURRENT_DEPTH = 4
# How much of a prompt a pass reads while other sequences wait for their tokens.
CPU_SHARED_PIECE, GPU_SHARED_PIECE = 64, 256
# The drafter's graph fills a whole vocabulary of logits for every row, wanted or not.
DRAFTER_BATCH = 64
# A tree's leaves, and the nodes drafted at each depth. Each takes a lane, and a lane costs a little time.
CPU_LEAVES, CPU_WIDTH = 4, 3
GPU_LEAVES, GPU_WIDTH = 16, 6


def load_pair(
    models: ModelSources, gpu_layers: int, stack: ExitStack, *, stock_kernels: bool = False
) -> ModelPair:
    """With so many layers of each on the default GPUs."""
    return open_pair(
        ModelFiles.of(models), DeviceLayout(gpu_layers, gpu_layers), stack, stock_kernels=stock_kernels
    )


def make_drafter(
    model: LlamaModel, target: TargetContext, *, slots: int, positions: int, drafts: int, window: int,
    threads: int, width: int = 1, batch_size: int = DRAFTER_BATCH, in_all: int = MAX_INT32,
) -> Drafter:  # fmt: skip
    """For so many settled `positions` in each slot and `in_all`, and paths of so many `drafts`."""
    sizes = DrafterSizes(
        slots, min(slots * positions, in_all), window, threads, min(DRAFTER_BATCH, batch_size), width, drafts
    )
    kind = kind_of(model)
    target.footprint[HOST, DRAFTER] += 4 * kind.kept_positions(sizes) * len(target.taps) * target.model.width
    return kind.make(model, target, sizes)


def _make_parts(
    pair: ModelPair, *, context_size: int, drafts: int, leaves: int, width: int, window: int, threads: int,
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


def _shared_piece(pair: ModelPair) -> int:
    return GPU_SHARED_PIECE if pair.target.offloaded else CPU_SHARED_PIECE


def make_decoder(
    pair: ModelPair, *, context_size: int, depth: int, threads: int, slots: int = 1,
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
    pair: ModelPair, costs: CostModel, *, context_size: int, threads: int, slots: int = 1,
    window: int = DEFAULT_DRAFT_WINDOW, lookup: bool = True, branches: bool = True,
    batch_size: int = TARGET_BATCH, contexts: int | None = None, parallel: int | None = None,
) -> Decoder:  # fmt: skip
    """For drafts sized by `costs`."""
    leaves, width = (GPU_LEAVES, GPU_WIDTH) if pair.target.offloaded else (CPU_LEAVES, CPU_WIDTH)
    branches = branches and pair.target.can_roll_back and not pair.small_cache
    leaves = min(leaves, min(MAX_LANES, batch_size) // slots) if branches and pair.drafter else 1
    width = min(width, leaves, MAX_LANES // slots - 1)  # a sliding window takes one more
    reach = kind_of(pair.drafter).reach(pair.drafter) if pair.drafter else DraftLimits()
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


@dataclass(frozen=True)
class Blueprint:
    """An engine's settings, from which the memory estimate and the engine build the same decoder."""

    threads: int
    chain: int | None = None
    no_draft: bool = False
    no_lookup: bool = False
    no_tree: bool = False
    draft_window: int | None = None
    parallel: int | None = None
    batch_size: int | None = None
    stock_kernels: bool = False

    def capacity(self, pair: ModelPair) -> Capacity:
        return choose_capacity(pair.target, pair.taps, self.parallel)

    def window(self, pair: ModelPair) -> int:
        return self.draft_window or choose_draft_window(pair.drafter)

    def is_planned(self, pair: ModelPair) -> bool:
        return not (self.chain or self.no_draft or (self.no_lookup and not pair.drafter))

    def build(self, pair: ModelPair, context_size: int, costs: CostModel | None = None) -> Decoder:
        capacity = self.capacity(pair)
        sizes = {
            "context_size": context_size,
            "threads": self.threads,
            "window": self.window(pair),
            "batch_size": choose_batch_size(
                pair.target, pair.taps, self.batch_size, capacity, self.chain or 0
            ),
            **asdict(capacity),
        }
        if not self.is_planned(pair):
            return make_decoder(pair, depth=self.chain or 0, **sizes)
        return make_tree_decoder(
            pair, costs or CostModel(), lookup=not self.no_lookup, branches=not self.no_tree, **sizes
        )


def saved_costs(pair: ModelPair, threads: int, gpu_layers: int) -> SavedCosts:
    """Filed under everything that the costs depend on. Fine-tunes of one model share them."""
    models = [model for model in (pair.target, pair.drafter) if model]
    shapes = [
        (name, each.type, each.shape) for model in models for name, each in model.header.tensors.items()
    ]
    kernels = pair.target.kernels and (pair.target.kernels.name, source_stamp(LIBRARIES / "src"))
    offload = gpu_layers if pair.target.offloaded else 0
    # A split that follows the free memory differs from run to run, and costs much the same.
    placements = [(model.device, replace(model.placement, split=())) for model in models]
    identity = (shapes, kernels, threads, offload, PINNED_VERSION, placements)
    return SavedCosts(cache_folder() / "costs", repr(identity))
