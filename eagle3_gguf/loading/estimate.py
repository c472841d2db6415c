"""Adds up the memory of a target and its drafter by building them with nothing allocated."""

from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, replace

from eagle3_gguf.llama.footprint import DRAFTER, Footprint
from eagle3_gguf.loading.decoder import Blueprint
from eagle3_gguf.loading.layout import DeviceLayout
from eagle3_gguf.loading.pair import ModelFiles, ModelPair, open_pair

# Even then llama.cpp keeps a record for each cell, so larger caches are extrapolated.
_MOST_CELLS = 1 << 17


@dataclass(frozen=True)
class LoadPlan:
    """What the fit may change."""

    layout: DeviceLayout
    context_size: int
    small_cache: bool = False


class Estimator:
    """It keeps the models of the last layout, until `stack` closes."""

    def __init__(
        self, files: ModelFiles, blueprint: Blueprint, layout: DeviceLayout, stack: ExitStack
    ) -> None:
        self._files, self._blueprint = files, blueprint
        self._models = stack.enter_context(ExitStack())
        self._known: dict[LoadPlan, Footprint] = {}
        self._open(layout)

    def _open(self, layout: DeviceLayout) -> None:
        self._models.close()
        stock_kernels = self._blueprint.stock_kernels
        self.pair: ModelPair = open_pair(
            self._files, layout, self._models, stock_kernels=stock_kernels, dry=True
        )
        self._layout = layout

    def __call__(self, setup: LoadPlan) -> Footprint:
        if setup not in self._known:
            self._known[setup] = self._add_up(setup)
        return self._known[setup]

    def _add_up(self, setup: LoadPlan) -> Footprint:
        if setup.layout != self._layout:
            self._open(setup.layout)
        most = _MOST_CELLS // self._blueprint.capacity(self.pair).contexts
        if setup.context_size > most:
            half, whole = (self(replace(setup, context_size=size)) for size in (most // 2, most))
            steps = (setup.context_size - most) / (most - most // 2)
            return whole + Counter({key: round(steps * size) for key, size in (whole - half).items()})
        pair = replace(self.pair, small_cache=setup.small_cache)
        with self._blueprint.build(pair, setup.context_size).target.context as context:
            total = pair.target.footprint + context.footprint
        if pair.drafter and pair.drafter is not pair.target:
            for (device, _), size in pair.drafter.footprint.items():
                total[device, DRAFTER] += size
        return total
