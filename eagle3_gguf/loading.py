"""Loads a target and its drafter, and wires them into a decoder."""

import os
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path

from eagle3_convert.gguf_header import GgufHeader, read_header
from eagle3_convert.target_facts import TargetFacts
from eagle3_gguf.decoding.loop import Decoder
from eagle3_gguf.decoding.planner import ChainPlanner
from eagle3_gguf.decoding.scheduler import Capacity
from eagle3_gguf.decoding.verify import Target
from eagle3_gguf.drafters.kind import Sizes
from eagle3_gguf.drafters.kinds import drafts_for_itself, kind_of
from eagle3_gguf.drafters.protocol import Drafter, Reach
from eagle3_gguf.kernels.backend import ATTENTION_CHUNK, LIBRARIES
from eagle3_gguf.kernels.variants import source_stamp
from eagle3_gguf.llama import PINNED_VERSION
from eagle3_gguf.llama.base_context import MAX_LANES
from eagle3_gguf.llama.context import TargetContext
from eagle3_gguf.llama.devices import HOST, Placement
from eagle3_gguf.llama.footprint import DRAFTER
from eagle3_gguf.llama.model import Model
from eagle3_gguf.models import Models, cache_folder
from eagle3_gguf.placing.layout import Layout
from eagle3_gguf.planning.costs import CostModel
from eagle3_gguf.planning.curve import MAX_PASS
from eagle3_gguf.planning.measuring import SavedCosts
from eagle3_gguf.planning.tree_planner import TreePlanner
from eagle3_gguf.settings import DEFAULT_DRAFT_WINDOW, MAX_INT32
from eagle3_gguf.sizing import (
    TARGET_BATCH,
    choose_batch_size,
    choose_capacity,
    choose_draft_window,
    most_in_a_chain_pass,
)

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


@dataclass(frozen=True)
class Files:
    target: Path
    drafter: Path | None

    @classmethod
    def of(cls, models: Models) -> "Files":
        return cls(models.target_file(), models.drafter_file())

    @cached_property
    def headers(self) -> dict[Path, GgufHeader]:
        """Read once for all loads, since a vocabulary takes time and memory."""
        headers = {path: read_header(path) for path in dict.fromkeys((self.target, self.drafter)) if path}
        targets, drafters = headers[self.target].metadata, headers[self.drafter or self.target].metadata
        # A drafter repeats its target's vocabulary, and one copy will do.
        drafters.update({key: entry for key, entry in targets.items() if drafters.get(key) == entry})
        return headers


def open_pair(
    files: Files, layout: Layout, stack: ExitStack, *, stock_kernels: bool = False, dry: bool = False
) -> Pair:
    """One file given as both is loaded once, and then it drafts with its MTP head if it has one."""
    is_shared = files.drafter is not None and os.path.samefile(files.target, files.drafter)
    with_head = is_shared and drafts_for_itself(files.headers[files.target])

    def load(path: Path, layers: int, placement: Placement, *, with_head: bool = False) -> Model:
        options = {"stock_kernels": stock_kernels, "with_head": with_head, "dry": dry}
        return stack.enter_context(
            Model(path, layers, placement=placement, header=files.headers[path], **options)
        )

    target = load(files.target, layout.gpu_layers, layout.whole_placement, with_head=with_head)
    if files.drafter is None:
        return Pair(target, None)
    drafter = target if is_shared else load(files.drafter, layout.draft_gpu_layers, layout.draft_placement)
    kind_of(drafter).check(TargetFacts.from_header(target.header), drafter.header)
    return Pair(target, drafter)


def load_pair(models: Models, gpu_layers: int, stack: ExitStack, *, stock_kernels: bool = False) -> Pair:
    """With so many layers of each on the default GPUs."""
    return open_pair(Files.of(models), Layout(gpu_layers, gpu_layers), stack, stock_kernels=stock_kernels)


def make_drafter(
    model: Model, target: TargetContext, *, slots: int, positions: int, drafts: int, window: int,
    threads: int, width: int = 1, batch_size: int = DRAFTER_BATCH, in_all: int = MAX_INT32,
) -> Drafter:  # fmt: skip
    """For so many settled `positions` in each slot and `in_all`, and paths of so many `drafts`."""
    sizes = Sizes(
        slots, min(slots * positions, in_all), window, threads, min(DRAFTER_BATCH, batch_size), width, drafts
    )
    kind = kind_of(model)
    target.footprint[HOST, DRAFTER] += 4 * kind.kept_positions(sizes) * len(target.taps) * target.model.width
    return kind.make(model, target, sizes)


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

    def capacity(self, pair: Pair) -> Capacity:
        return choose_capacity(pair.target, pair.taps, self.parallel)

    def window(self, pair: Pair) -> int:
        return self.draft_window or choose_draft_window(pair.drafter)

    def is_planned(self, pair: Pair) -> bool:
        return not (self.chain or self.no_draft or (self.no_lookup and not pair.drafter))

    def build(self, pair: Pair, context_size: int, costs: CostModel | None = None) -> Decoder:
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


def saved_costs(pair: Pair, threads: int, gpu_layers: int) -> SavedCosts:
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
