"""Estimates the memory of a target and its drafter, by building them with nothing allocated."""

from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, replace

from eagle3_gguf.config.engine_config import EngineConfig
from eagle3_gguf.drafters.registry import kind_of
from eagle3_gguf.llama.devices import HOST
from eagle3_gguf.llama.footprint import DRAFTER, Footprint
from eagle3_gguf.loading.decoder import build_decoder
from eagle3_gguf.loading.layout import DeviceLayout
from eagle3_gguf.loading.pair import ModelFiles, ModelPair, open_pair
from eagle3_gguf.loading.sizing import choose_sizes

# Even a dry context keeps a record for each cell, so larger KV caches are extrapolated.
_MAX_CELLS = 1 << 17


@dataclass(frozen=True)
class LoadPlan:
    """The choices that fitting to memory may change."""

    layout: DeviceLayout
    context_size: int
    small_cache: bool = False


class MemoryEstimator:
    """Gives the footprint of any `LoadPlan`. It keeps the last layout's dry models until `stack` closes."""

    def __init__(
        self, files: ModelFiles, config: EngineConfig, layout: DeviceLayout, stack: ExitStack
    ) -> None:
        self._files, self._config = files, config
        self._models = stack.enter_context(ExitStack())
        self._known: dict[LoadPlan, Footprint] = {}
        self._open(layout)

    def _open(self, layout: DeviceLayout) -> None:
        self._models.close()
        self.pair: ModelPair = open_pair(
            self._files, layout, self._models, stock_kernels=self._config.stock_kernels, dry=True
        )
        self._layout = layout

    def __call__(self, setup: LoadPlan) -> Footprint:
        if setup not in self._known:
            self._known[setup] = self._add_up(setup)
        return self._known[setup]

    def _add_up(self, plan: LoadPlan) -> Footprint:
        if plan.layout != self._layout:
            self._open(plan.layout)
        pair = replace(self.pair, small_cache=plan.small_cache)
        sizes = choose_sizes(pair, self._config, plan.context_size)
        if plan.context_size > (longest := _MAX_CELLS // sizes.capacity.contexts):
            half, whole = (self(replace(plan, context_size=size)) for size in (longest // 2, longest))
            steps = (plan.context_size - longest) / (longest - longest // 2)
            return whole + Counter({key: round(steps * size) for key, size in (whole - half).items()})
        decoder = build_decoder(pair, self._config, sizes)
        with decoder.target.context as context:
            total = pair.target.footprint + context.footprint
        if pair.drafter and decoder.drafter:
            weights: Footprint = Counter() if pair.drafter is pair.target else pair.drafter.footprint
            for (device, _), size in (weights + decoder.drafter.footprint).items():
                total[device, DRAFTER] += size
            # The drafter keeps the target's hidden states, as floats, until it has read them.
            positions = kind_of(pair.drafter).kept_positions(sizes.for_drafter())
            total[HOST, DRAFTER] += 4 * positions * len(pair.taps) * pair.target.width
        return total
