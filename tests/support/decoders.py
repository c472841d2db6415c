"""Opens models and builds decoders and drafters without an `Engine`, at sizes that a test chooses."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any, cast

from eagle3_gguf.config.engine_config import EngineConfig
from eagle3_gguf.config.limits import LLAMA_CPP_GRAPH
from eagle3_gguf.decoding.loop import Decoder
from eagle3_gguf.decoding.planning.costs import CostModel
from eagle3_gguf.decoding.scheduler import Capacity
from eagle3_gguf.drafters.kind import DrafterSizes
from eagle3_gguf.drafters.protocol import Drafter
from eagle3_gguf.drafters.registry import kind_of
from eagle3_gguf.llama.devices import Placement
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.llama.target_context import TargetContext
from eagle3_gguf.loading import decoder
from eagle3_gguf.loading.layout import DeviceLayout
from eagle3_gguf.loading.pair import ModelFiles, ModelPair, open_drafter, open_pair
from eagle3_gguf.loading.sizing import (
    DRAFTER_BATCH,
    TARGET_BATCH,
    DecoderSizes,
    DraftShape,
    chain_shape,
    choose_sizes,
    tree_shape,
)
from eagle3_gguf.loading.sources import ModelSources


def open_model(path: Path, *arguments: Any, **options: Any) -> LlamaModel:
    """Opens a drafter for llama.cpp's graph."""
    options.setdefault("placement", Placement(draft_graph=LLAMA_CPP_GRAPH))
    return cast(LlamaModel, open_drafter(path, *arguments, **options))


def open_models(
    target: Path,
    drafter: Path,
    stack: ExitStack,
    layout: DeviceLayout | None = None,
    *,
    stock_kernels: bool = False,
) -> ModelPair:
    """Loads a target and its drafter, by default on the CPU. They close with `stack`."""
    files = ModelFiles.of(ModelSources.locate(target, drafter, no_draft=False))
    return open_pair(files, layout or DeviceLayout(0, 0), stack, stock_kernels=stock_kernels)


def build_drafter(
    model: LlamaModel, target: TargetContext, *, slots: int, positions: int, drafts: int, window: int,
    threads: int, width: int = 1, batch_size: int = DRAFTER_BATCH,
) -> Drafter:  # fmt: skip
    """Builds the kind of drafter that `model` is, with room for `positions` in each slot."""
    sizes = DrafterSizes(slots, slots * positions, window, threads, batch_size, width, drafts)
    return kind_of(model).make(model, target, sizes)


def _sizes(shape: DraftShape, slots: int, **sizes: int) -> DecoderSizes:
    """Returns sizes with which all slots can run at once, each with a full context."""
    return DecoderSizes(capacity=Capacity(slots, slots, slots), shape=shape, **sizes)


def build_chain_decoder(pair: ModelPair, *, depth: int, slots: int = 1, **sizes: int) -> Decoder:
    """Builds a decoder that drafts chains of a fixed depth."""
    return decoder.build_chain_decoder(pair, _sizes(chain_shape(pair, depth), slots, **sizes))


def build_tree_decoder(pair: ModelPair, costs: CostModel, *, slots: int = 1, **sizes: int) -> Decoder:
    """Builds a decoder whose planner sizes its trees by `costs`."""
    shape = tree_shape(pair, slots, TARGET_BATCH, branches=True)
    return decoder.build_tree_decoder(pair, _sizes(shape, slots, **sizes), costs)


def build_default_decoder(pair: ModelPair, context_size: int, costs: CostModel) -> Decoder:
    """Builds the decoder of an `Engine` with one thread and default settings, but with the given costs."""
    config = EngineConfig(threads=1)
    return decoder.build_decoder(pair, config, choose_sizes(pair, config, context_size), costs)
