"""The steps from an `EngineConfig` to a decoder that is ready to run."""

import logging
import math
from contextlib import ExitStack
from dataclasses import dataclass, replace

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.readers.gguf_header import GgufHeader
from eagle3_gguf.config.engine_config import EngineConfig
from eagle3_gguf.config.limits import OWN_GRAPH
from eagle3_gguf.decoding.planning.saved_costs import SavedCosts
from eagle3_gguf.decoding.scheduler import Scheduler
from eagle3_gguf.drafters.registry import kind_of_file
from eagle3_gguf.graph.choice import GraphChoice
from eagle3_gguf.kernels.backend import LIBRARIES
from eagle3_gguf.kernels.variants import source_stamp
from eagle3_gguf.loading.decoder import build_decoder
from eagle3_gguf.loading.default_drafter import DrafterRoom
from eagle3_gguf.loading.expected_costs import expected_costs
from eagle3_gguf.loading.layout import DeviceLayout, choose_layout
from eagle3_gguf.loading.memory_fit import (
    MemoryFit,
    fit_to_memory,
    fit_with_room_to_spare,
    fits_beside,
    require_room_alone,
)
from eagle3_gguf.loading.pair import ModelFiles, ModelPair, open_drafter, open_pair
from eagle3_gguf.loading.sizing import DecoderSizes, choose_sizes
from eagle3_gguf.loading.sources import ModelSources
from eagle3_gguf.models.cache import cache_folder
from eagle3_gguf.process.pin import PINNED_VERSION
from eagle3_gguf.system.memory import available_memory

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Loaded:
    """The models and the scheduler of an engine, with the choices that loading made."""

    pair: ModelPair
    fit: MemoryFit
    sizes: DecoderSizes
    scheduler: Scheduler
    costs: SavedCosts | None  # None if drafts are not planned by their cost


def _locate(config: EngineConfig, layout: DeviceLayout) -> ModelSources:
    return ModelSources.locate(
        config.model,
        config.draft,
        no_draft=config.no_draft,
        keep_bundled=config.chain is not None,
        room=_room_for_a_drafter(config, layout),
    )


def fetch_sources(config: EngineConfig) -> ModelSources:
    """Downloads and converts the models that `config` asks for, and loads neither."""
    with ExitStack() as stack:
        return _locate(config, choose_layout(config.devices, stack)).fetched()


def has_room_beside(sources: ModelSources, config: EngineConfig, loaded: list[MemoryFit]) -> bool:
    """Returns whether the models fit in memory as the flags ask, beside others that are `loaded`.

    It raises an error if unloading the others would not help, so that they can stay.
    """
    with ExitStack() as stack:
        files, layout = ModelFiles.of(sources), choose_layout(config.devices, stack)
        if fits_beside(files, config, layout, loaded):
            return True
        if _drafter_is_optional(sources, config):
            files = replace(files, drafter=None)
        require_room_alone(files, config, layout, loaded)
        return False


def _drafter_is_optional(sources: ModelSources, config: EngineConfig) -> bool:
    return bool(sources.default and sources.default.is_optional and config.chain is None)


def plan_load(
    config: EngineConfig, stack: ExitStack, sources: ModelSources | None = None
) -> tuple[ModelFiles, MemoryFit]:
    """Fetches the files, chooses the devices and fits both models to their memory, with no weights loaded.

    With `sources`, the models in `config` are not looked for.
    """
    layout = choose_layout(config.devices, stack)
    sources = sources or _locate(config, layout)
    if config.chain is not None and sources.drafter is None and not config.no_draft:
        raise Eagle3Error("--chain needs a drafter. Give one with -md, or leave --chain out.")
    files = ModelFiles.of(sources)
    if config.draft_fp8_cache and not config.no_draft:
        _require_fp8_cache(files)
    if config.devices.draft_graph == OWN_GRAPH and files.drafter:
        _require_own_graph(files.headers[files.drafter])
    if _drafter_is_optional(sources, config):
        fit = fit_with_room_to_spare(files, config, layout)
    else:
        fit = fit_to_memory(files, config, layout)
    if fit is None:
        logger.warning("Drafts come from the lookup alone, because the memory has no room for a drafter.")
        sources, files = ModelSources(sources.target, None), replace(files, drafter=None)
        fit = fit_to_memory(files, config, layout)
    if not config.no_draft:
        logger.info("%s", _describe_drafting(sources, config))
    return files, fit


def _room_for_a_drafter(config: EngineConfig, layout: DeviceLayout) -> DrafterRoom:
    """Returns the limits on a default drafter. Memory is a limit only if it holds both models whole."""
    is_offloaded = layout.placement.devices_for(layout.gpu_layers) or layout.draft_placement.devices_for(
        layout.draft_gpu_layers
    )
    is_limited = config.devices.fit and config.chain is None and not is_offloaded
    return DrafterRoom(
        available_memory() if is_limited else math.inf,
        lambda path: open_drafter(path, 0, stock_kernels=config.stock_kernels, dry=True).close(),
    )


def _require_fp8_cache(files: ModelFiles) -> None:
    header = files.headers[files.drafter] if files.drafter else None
    if header is None or not kind_of_file(header).has_fp8_cache(header):
        raise Eagle3Error(
            "--draft-fp8-cache is only for the DSpark drafters of DeepSeek-V4 and V4.1, and "
            f"{f'{header.name} is not one' if header else 'there is no drafter'}. Leave it out."
        )


def _require_own_graph(drafter: GgufHeader) -> None:
    if not isinstance(kind_of_file(drafter).load, GraphChoice):
        raise Eagle3Error(
            f"--draft-graph {OWN_GRAPH} is only for EAGLE-3, DFlash and DSpark drafters, and "
            f"{drafter.name} is not one. Leave it out."
        )


def _describe_drafting(sources: ModelSources, config: EngineConfig) -> str:
    """Returns the line that says where drafts come from."""
    uses_lookup = config.plans_trees(has_drafter=sources.drafter is not None) and not config.no_lookup
    if sources.drafter is None:
        return "With no drafter, the lookup drafts alone." if uses_lookup else "Nothing drafts."
    name = sources.default.description if sources.default else sources.drafter.argument
    return f"Drafting with {name}{' and the lookup' if uses_lookup else ''}."


def load(config: EngineConfig, stack: ExitStack, sources: ModelSources | None = None) -> Loaded:
    """Loads everything that `config` asks for. It stays open until `stack` closes."""
    files, fit = plan_load(config, stack, sources)
    layout = fit.setup.layout
    pair = open_pair(files, layout, stack, stock_kernels=config.stock_kernels)
    pair = replace(pair, small_cache=fit.setup.small_cache)
    sizes = choose_sizes(pair, config, fit.setup.context_size)
    costs = None
    if config.plans_trees(has_drafter=pair.drafter is not None):
        costs = saved_costs(pair, config.threads, layout.gpu_layers)
    decoder = build_decoder(pair, config, sizes, costs.model if costs else None)
    if costs:
        costs.load_or_measure(decoder.target, expected_costs(pair.target.header))
        stack.callback(costs.save)
    return Loaded(pair, fit, sizes, Scheduler(decoder, sizes.capacity.parallel, sizes.committed_cells), costs)


def saved_costs(pair: ModelPair, threads: int, gpu_layers: int) -> SavedCosts:
    """Returns the planner's costs, filed under all that they depend on. Fine-tunes get the same file."""
    models = [model for model in (pair.target, pair.drafter) if model]
    shapes = [
        (name, each.type, each.shape) for model in models for name, each in model.header.tensors.items()
    ]
    kernels = pair.target.kernels and (pair.target.kernels.name, source_stamp(LIBRARIES / "src"))
    offload = gpu_layers if pair.target.offloaded else 0
    # A split that follows the free memory differs from run to run, and costs much the same.
    placements = [(model.device, replace(model.placement, split=())) for model in models]
    identity = (shapes, kernels, pair.target.packed_types, threads, offload, PINNED_VERSION, placements)
    return SavedCosts(cache_folder() / "costs", repr(identity))
