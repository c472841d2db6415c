"""Keeps the released functions and classes that the package itself no longer uses.

`eagle3_convert/_moved.py` gives them their old paths. Nothing else may import this module.
"""

import inspect
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.readers.gguf_header import GgufHeader, read_header
from eagle3_gguf.cli.options import DeviceOptions, EngineOptions
from eagle3_gguf.cli.sampling_options import SamplingOptions
from eagle3_gguf.config.device_flags import DeviceFlags
from eagle3_gguf.config.engine_config import EngineConfig
from eagle3_gguf.config.limits import DEFAULT_CONTEXT, DEFAULT_DRAFT_WINDOW, MAX_INT32
from eagle3_gguf.decoding.loop import Decoder
from eagle3_gguf.decoding.planning.costs import CostModel
from eagle3_gguf.decoding.scheduler import Capacity
from eagle3_gguf.drafters.kind import DrafterSizes
from eagle3_gguf.drafters.protocol import Drafter
from eagle3_gguf.drafters.registry import kind_of, kind_of_file
from eagle3_gguf.ggml.bindings import describe_device, gpu_devices
from eagle3_gguf.llama.devices import Placement
from eagle3_gguf.llama.load_settings import metadata_overrides
from eagle3_gguf.llama.model import ALL_LAYERS, LlamaModel
from eagle3_gguf.llama.target_context import TargetContext
from eagle3_gguf.loading import sizing
from eagle3_gguf.loading.decoder import build_chain_decoder, build_decoder, build_tree_decoder
from eagle3_gguf.loading.estimate import MemoryEstimator
from eagle3_gguf.loading.layout import DeviceLayout
from eagle3_gguf.loading.memory_fit import MemoryFit, fit_to_memory
from eagle3_gguf.loading.pair import ModelFiles, ModelPair, open_pair
from eagle3_gguf.loading.sizing import DRAFTER_BATCH, TARGET_BATCH, DecoderSizes
from eagle3_gguf.loading.sources import ModelSources


def has_gpu() -> bool:
    return bool(gpu_devices())


def gpu_names() -> list[str]:
    return list(map(describe_device, gpu_devices()))


def key_overrides(header: GgufHeader) -> Any:
    """Returns the metadata that llama.cpp should take in place of a file's."""
    return metadata_overrides(kind_of_file(header).load_rules.changed_keys(header))


def _fraction_without_window(model: LlamaModel) -> float:
    """Returns a guess at the fraction of layers with no sliding window, which llama.cpp does not tell."""
    architecture = model.header.architecture
    pattern = model.header.get(f"{architecture}.attention.sliding_window_pattern")
    if isinstance(pattern, list) and pattern:
        return pattern.count(False) / len(pattern)
    return 1 / (pattern if type(pattern) is int and pattern > 0 else 6 if architecture == "gemma3" else 2)


class _AnyLlamaModel(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, LlamaModel) if cls is Model else super().__instancecheck__(instance)


class Model(LlamaModel, metaclass=_AnyLlamaModel):
    """A `LlamaModel` that looks up the rules for its own file. Every `LlamaModel` counts as an instance."""

    share_without_window = property(_fraction_without_window)

    def __init__(
        self, path: Path, gpu_layers: int = ALL_LAYERS, *, stock_kernels: bool = False, mmap: bool = True,
        with_head: bool = False, placement: Placement | None = None, dry: bool = False,
        header: GgufHeader | None = None,
    ) -> None:  # fmt: skip
        header = header or read_header(path)
        super().__init__(
            path, gpu_layers, stock_kernels=stock_kernels, mmap=mmap, with_head=with_head,
            placement=placement, dry=dry, header=header, rules=kind_of_file(header).load_rules,
        )  # fmt: skip


def choose_context_size(model: LlamaModel, asked: int | None, contexts: int = 1) -> int:
    """Returns the context size of a loaded model, and refuses one whose KV cache would clearly not fit."""
    size = sizing.wanted_context_size(model, asked)
    if not model.offloaded and model.can_roll_back and (cells := contexts * size) > DEFAULT_CONTEXT:
        fraction = _fraction_without_window(model) if sizing.wants_small_cache(model, cells) else 1
        needed = cells * model.cache_bytes_per_token * fraction
        available = sizing.available_memory()  # type: ignore[attr-defined]
        if needed > available:
            raise Eagle3Error(
                f"A context of {cells} tokens needs about {needed / 1e9:.0f} GB, and "
                f"{available / 1e9:.0f} GB is available. Lower -c{' or -np' * (contexts > 1)}."
            )
    return size


def load_pair(
    models: ModelSources, gpu_layers: int, stack: ExitStack, *, stock_kernels: bool = False
) -> ModelPair:
    """Loads both models, with that many layers of each on the default GPUs."""
    layout = DeviceLayout(gpu_layers, gpu_layers)
    return open_pair(ModelFiles.of(models), layout, stack, stock_kernels=stock_kernels)


def make_drafter(
    model: LlamaModel, target: TargetContext, *, slots: int, positions: int, drafts: int, window: int,
    threads: int, width: int = 1, batch_size: int = DRAFTER_BATCH, in_all: int = MAX_INT32,
) -> Drafter:  # fmt: skip
    """Builds a drafter for `positions` in each slot and `in_all` together, and paths of `drafts` tokens."""
    positions, batch_size = min(slots * positions, in_all), min(DRAFTER_BATCH, batch_size)
    sizes = DrafterSizes(slots, positions, window, threads, batch_size, width, drafts)
    return kind_of(model).make(model, target, sizes)


def make_decoder(
    pair: ModelPair, *, context_size: int, depth: int, threads: int, slots: int = 1,
    batch_size: int = TARGET_BATCH, window: int = DEFAULT_DRAFT_WINDOW, contexts: int | None = None,
    parallel: int | None = None,
) -> Decoder:  # fmt: skip
    """Builds a decoder for chains of a fixed depth, or with no drafter for plain decoding."""
    sizes = DecoderSizes(
        context_size=context_size,
        threads=threads,
        capacity=Capacity(parallel or slots, slots, contexts or slots),
        shape=sizing.chain_shape(pair, depth),
        batch_size=batch_size,
        draft_window=window,
    )
    return build_chain_decoder(pair, sizes)


def make_tree_decoder(
    pair: ModelPair, costs: CostModel, *, context_size: int, threads: int, slots: int = 1,
    window: int = DEFAULT_DRAFT_WINDOW, lookup: bool = True, branches: bool = True,
    batch_size: int = TARGET_BATCH, contexts: int | None = None, parallel: int | None = None,
) -> Decoder:  # fmt: skip
    """Builds a decoder whose drafts are sized by `costs`."""
    sizes = DecoderSizes(
        context_size=context_size,
        threads=threads,
        capacity=Capacity(parallel or slots, slots, contexts or slots),
        shape=sizing.tree_shape(pair, slots, batch_size, branches=branches),
        batch_size=batch_size,
        draft_window=window,
    )
    return build_tree_decoder(pair, sizes, costs, lookup=lookup)


@dataclass(frozen=True)
class Blueprint:
    """The part of an `EngineConfig` that shapes its decoder."""

    threads: int
    chain: int | None = None
    no_draft: bool = False
    no_lookup: bool = False
    no_tree: bool = False
    draft_window: int | None = None
    parallel: int | None = None
    batch_size: int | None = None
    stock_kernels: bool = False

    def _config(self) -> EngineConfig:
        return EngineConfig(**asdict(self))

    def capacity(self, pair: ModelPair) -> Capacity:
        return sizing.choose_capacity(pair.target, pair.taps, self.parallel)

    def window(self, pair: ModelPair) -> int:
        return self.draft_window or sizing.choose_draft_window(pair.drafter)

    def is_planned(self, pair: ModelPair) -> bool:
        return self._config().plans_trees(has_drafter=pair.drafter is not None)

    def build(self, pair: ModelPair, context_size: int, costs: CostModel | None = None) -> Decoder:
        config = self._config()
        return build_decoder(pair, config, sizing.choose_sizes(pair, config, context_size), costs)


class Estimator(MemoryEstimator):
    """A `MemoryEstimator` that takes a `Blueprint`."""

    def __init__(
        self, files: ModelFiles, blueprint: Blueprint, layout: DeviceLayout, stack: ExitStack
    ) -> None:
        super().__init__(files, blueprint._config(), layout, stack)


def fit_memory(
    files: ModelFiles, blueprint: Blueprint, layout: DeviceLayout, flags: DeviceFlags, ctx_size: int | None
) -> MemoryFit:
    """Runs `fit_to_memory` on the config that these settings make up."""
    return fit_to_memory(files, replace(blueprint._config(), devices=flags, ctx_size=ctx_size), layout)


_Command = TypeVar("_Command", bound=Callable[..., None])

_ENGINE_FLAGS = """
    model draft ctx_size threads n_gpu_layers no_draft chain stock_kernels chat_template_file no_lookup
    no_tree draft_window
""".split()  # noqa: SIM905
_FLAGS = {**inspect.signature(EngineOptions).parameters, **inspect.signature(SamplingOptions).parameters}

# These are the Typer annotations of flags that are now declared as fields of a flag group.
Chain = _FLAGS["chain"].annotation
DraftWindow = _FLAGS["draft_window"].annotation
MaxTokens = _FLAGS["max_tokens"].annotation
MinP = _FLAGS["min_p"].annotation
NoLookup = _FLAGS["no_lookup"].annotation
NoTree = _FLAGS["no_tree"].annotation
RepeatPenalty = _FLAGS["repeat_penalty"].annotation
Seed = _FLAGS["seed"].annotation
StockKernels = _FLAGS["stock_kernels"].annotation
Stop = _FLAGS["stop"].annotation
TemplateFile = _FLAGS["chat_template_file"].annotation
TopK = _FLAGS["top_k"].annotation
TopP = _FLAGS["top_p"].annotation


def engine_arguments(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the arguments of `Engine` that are among a command's parameters and its `**devices`."""
    return {name: parameters[name] for name in _ENGINE_FLAGS} | dict(parameters.get("devices", {}))


def with_device_flags(command: _Command) -> _Command:
    """Shows Typer the device flags, except -ngl, in place of the command's `**devices`."""
    signature = inspect.signature(command)
    *own, _ = signature.parameters.values()
    flags = inspect.signature(DeviceOptions).parameters.values()
    added = [flag for flag in flags if flag.name not in _ENGINE_FLAGS]
    command.__signature__ = signature.replace(parameters=own + added)  # type: ignore[attr-defined]
    command.__annotations__.update({flag.name: flag.annotation for flag in added})
    return command
