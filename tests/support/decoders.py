"""Opens models and builds decoders and drafters without an `Engine`.

Tests and scripts go through these functions, so that a change to the loading package is followed in one file.
"""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from eagle3_gguf.decoding.loop import Decoder
from eagle3_gguf.decoding.planning.costs import CostModel
from eagle3_gguf.drafters.protocol import Drafter
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.llama.target_context import TargetContext
from eagle3_gguf.loading.decoder import Blueprint, make_decoder, make_drafter, make_tree_decoder
from eagle3_gguf.loading.layout import DeviceLayout
from eagle3_gguf.loading.pair import ModelFiles, ModelPair, open_pair
from eagle3_gguf.loading.sources import ModelSources


def open_model(path: Path, *arguments: Any, **options: Any) -> LlamaModel:
    """Loads a drafter's file. It takes the arguments of `LlamaModel`."""
    return LlamaModel(path, *arguments, **options)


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


def build_drafter(model: LlamaModel, target: TargetContext, **sizes: Any) -> Drafter:
    """Builds the kind of drafter that `model` is."""
    return make_drafter(model, target, **sizes)


def build_chain_decoder(pair: ModelPair, **sizes: Any) -> Decoder:
    """Builds a decoder that drafts chains of a fixed depth."""
    return make_decoder(pair, **sizes)


def build_tree_decoder(pair: ModelPair, costs: CostModel, **sizes: Any) -> Decoder:
    """Builds a decoder whose planner sizes its trees by `costs`."""
    return make_tree_decoder(pair, costs, **sizes)


def build_default_decoder(pair: ModelPair, context_size: int, costs: CostModel) -> Decoder:
    """Builds the decoder of an `Engine` with one thread and default settings, but with the given costs."""
    return Blueprint(1).build(pair, context_size, costs)
