"""Makes the contexts of a loaded pair, and joins them with a planner into a decoder."""

from eagle3_gguf.config.engine_config import EngineConfig
from eagle3_gguf.decoding.loop import Decoder
from eagle3_gguf.decoding.planning.chain_planner import ChainPlanner
from eagle3_gguf.decoding.planning.cost_curve import MAX_PASS
from eagle3_gguf.decoding.planning.costs import CostModel
from eagle3_gguf.decoding.planning.tree_planner import TreePlanner
from eagle3_gguf.decoding.verify import Target
from eagle3_gguf.drafters.protocol import Drafter
from eagle3_gguf.drafters.registry import kind_of
from eagle3_gguf.kernels.backend import ATTENTION_CHUNK
from eagle3_gguf.llama.output_state_context import OutputStateContext
from eagle3_gguf.llama.target_context import TargetContext
from eagle3_gguf.loading.pair import ModelPair
from eagle3_gguf.loading.sizing import RECURRENT_DEPTH, DecoderSizes, draft_limits

# A pass prefills at most this many tokens while other sequences wait for theirs.
CPU_PREFILL_CHUNK, GPU_PREFILL_CHUNK = 64, 256


def build_decoder(
    pair: ModelPair, config: EngineConfig, sizes: DecoderSizes, costs: CostModel | None = None
) -> Decoder:
    """Builds the decoder that `config` asks for. Its contexts close with their models."""
    if config.plans_trees(has_drafter=pair.drafter is not None):
        return build_tree_decoder(pair, sizes, costs or CostModel(), lookup=not config.no_lookup)
    return build_chain_decoder(pair, sizes)


def build_chain_decoder(pair: ModelPair, sizes: DecoderSizes) -> Decoder:
    """Builds a decoder that drafts chains of a fixed depth, or with no drafter decodes plainly."""
    target, drafter = _make_contexts(pair, sizes)
    planner = ChainPlanner(drafter, sizes.shape.depth, sizes.batch_size, _prefill_chunk(pair))
    in_order = pair.target.kernels is not None
    return Decoder(Target(target, sizes.capacity.slots, in_order=in_order), drafter, planner)


def build_tree_decoder(
    pair: ModelPair, sizes: DecoderSizes, costs: CostModel, *, lookup: bool = True
) -> Decoder:
    """Builds a decoder whose planner sizes each round's trees by `costs`."""
    target, drafter = _make_contexts(pair, sizes)
    in_order = pair.target.kernels is not None
    planner = TreePlanner(
        drafter,
        costs,
        lookup=lookup,
        leaves=sizes.shape.leaves,
        batch_size=sizes.batch_size,
        run=ATTENTION_CHUNK if in_order else None,
        shared_piece=_prefill_chunk(pair),
        max_depth=MAX_PASS - 1 if pair.target.can_roll_back else RECURRENT_DEPTH,
        reach=draft_limits(pair),
    )
    return Decoder(Target(target, sizes.capacity.slots, in_order=in_order), drafter, planner)


def _make_contexts(pair: ModelPair, sizes: DecoderSizes) -> tuple[TargetContext, Drafter | None]:
    capacity, shape = sizes.capacity, sizes.shape
    reads_cache = pair.drafter is not None and kind_of(pair.drafter).reads_target_cache
    target = (OutputStateContext if reads_cache else TargetContext)(
        pair.target,
        cells=sizes.committed_cells + capacity.parallel * shape.tokens,
        lanes=capacity.slots * shape.leaves,
        batch_size=sizes.batch_size,
        outputs=capacity.parallel * (shape.tokens + 1),
        threads=sizes.threads,
        taps=pair.taps,
        undo_depth=0 if pair.target.can_roll_back else shape.undo_depth,
        small_cache=pair.small_cache,
    )
    if pair.drafter is None:
        return target, None
    return target, kind_of(pair.drafter).make(pair.drafter, target, sizes.for_drafter())


def _prefill_chunk(pair: ModelPair) -> int:
    return GPU_PREFILL_CHUNK if pair.target.offloaded else CPU_PREFILL_CHUNK
