"""Fits whatever the flags leave open to the memory that is free: the context first, and then the offload."""

import logging
import math
import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.files.inputs import describe_size
from eagle3_gguf.config.device_flags import DeviceFlags
from eagle3_gguf.llama.devices import HOST, Device
from eagle3_gguf.llama.footprint import CACHE, COMPUTE, DRAFTER, WEIGHTS, Footprint
from eagle3_gguf.loading import sizing
from eagle3_gguf.loading.decoder import Blueprint
from eagle3_gguf.loading.estimate import Estimator, LoadPlan
from eagle3_gguf.loading.layer_split import layer_counts, layer_sizes
from eagle3_gguf.loading.layout import EXPERTS, DeviceLayout
from eagle3_gguf.loading.pair import ModelFiles
from eagle3_gguf.system.memory import available_memory

_STEP = 256  # tokens, to which llama.cpp rounds a cache
_LEAST_CONTEXT = 512
_CONTEXT_WORTH_LAYERS = 4096  # below it, layers leave a GPU before the context shrinks further
# Left free for drivers' own pools, for requests, and for the estimate's error.
_SPARE_SHARE, _MOST_SPARE = 0.1, 512e6

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class MemoryFit:
    setup: LoadPlan
    footprint: Footprint
    room: dict[str, float]  # the bytes that each device could give


def _less_spare(free: float) -> float:
    return free - min(_SPARE_SHARE * free, _MOST_SPARE)


def _first(candidates: Iterable[LoadPlan], fits: Callable[[LoadPlan], bool]) -> LoadPlan | None:
    """Each candidate takes less than the one before."""
    ordered = list(candidates)
    if not (ordered and fits(ordered[-1])):
        return None
    return ordered[bisect_left(ordered, True, hi=len(ordered) - 1, key=fits)]


def _shorter(setup: LoadPlan, least: int) -> Iterator[LoadPlan]:
    sizes = range((setup.context_size - 1) // _STEP * _STEP, least - 1, -_STEP)
    return (replace(setup, context_size=size) for size in sizes)


def _with(setup: LoadPlan, **changes: object) -> LoadPlan:
    return replace(setup, layout=replace(setup.layout, **changes))  # type: ignore[arg-type]


def _split(setup: LoadPlan, shares: tuple[float, ...]) -> LoadPlan:
    return _with(setup, placement=replace(setup.layout.placement, split=shares))


class _Fitter:
    def __init__(self, estimate: Estimator, flags: DeviceFlags, may_shorten: bool) -> None:
        self._estimate, self._flags, self._may_shorten = estimate, flags, may_shorten
        target, drafter = estimate.pair.target, estimate.pair.drafter
        self._layers = len(target.layer_devices)  # with the head
        self._has_experts = any(re.search(EXPERTS, name) for name in target.header.tensors)
        self._target_devices = target.devices
        self._devices: list[Device] = list(
            dict.fromkeys((*target.devices, *(drafter.devices if drafter else ())))
        )
        self.room = {HOST: _less_spare(available_memory())}
        self.room |= {device.name: _less_spare(device.free) for device in self._devices}

    def _needs(self, setup: LoadPlan, name: str, *, mapped: bool = False) -> int:
        """`mapped` leaves out the weights that can stay in their file."""
        names = {name, *(each.name for each in self._devices if name == HOST and each.uses_host_memory)}
        sizes = self._estimate(setup).items()
        return sum(size for key, size in sizes if key[0] in names and not (mapped and key == (HOST, WEIGHTS)))

    def _fits_devices(self, setup: LoadPlan) -> bool:
        return all(self._needs(setup, each.name) <= self.room[each.name] for each in self._devices)

    def _fits_host(self, setup: LoadPlan, *, mapped: bool = False) -> bool:
        return self._needs(setup, HOST, mapped=mapped) <= self.room[HOST]

    def _rooms(self, setup: LoadPlan) -> list[float]:
        """What the target's devices have for its layers. Nothing if the split is not ours."""
        footprint = self._estimate(setup)
        names = [each.name for each in self._target_devices]
        rooms = [
            max(self.room[name] - footprint[name, DRAFTER] - footprint[name, COMPUTE], 0) for name in names
        ]
        return rooms if not self._flags.split and len(rooms) > 1 and 0 < sum(rooms) < math.inf else []

    def share_out(self, setup: LoadPlan) -> LoadPlan:
        if not (rooms := self._rooms(setup)):
            return setup
        return _split(setup, tuple(round(each / sum(rooms), 2) for each in rooms))

    def _reshared(self, setup: LoadPlan, moved: list[LoadPlan]) -> list[LoadPlan]:
        """Without their experts the first layers are small, so the first devices take more of them."""
        if not (rooms := self._rooms(setup)):
            return moved
        cache = sum(size for (_, part), size in self._estimate(setup).items() if part == CACHE)
        sizes = partial(layer_sizes, self._estimate.pair.target.header, self._layers, cache_bytes=cache)
        return [_split(each, layer_counts(sizes(each.layout.cpu_expert_layers), rooms)) for each in moved]

    def _fewer_layers(self, setup: LoadPlan) -> LoadPlan | None:
        most = setup.layout.gpu_layers if 0 <= setup.layout.gpu_layers < self._layers else self._layers
        return _first(
            (_with(setup, gpu_layers=count) for count in range(most - 1, -1, -1)), self._fits_devices
        )

    def onto_devices(self, setup: LoadPlan) -> LoadPlan:
        """The drafter stays whole while any of the target is left to move."""
        if self._fits_devices(setup):
            return setup
        flags = self._flags
        if self._may_shorten:
            if found := _first(_shorter(setup, _CONTEXT_WORTH_LAYERS), self._fits_devices):
                return found
            setup = replace(setup, context_size=min(setup.context_size, _CONTEXT_WORTH_LAYERS))
        # Experts are most of the weights and little of the work, so they leave before whole layers do.
        if self._has_experts and flags.gpu_layers is flags.cpu_expert_layers is None:
            moved = [_with(setup, cpu_expert_layers=count) for count in range(1, self._layers)]
            reshared = self._reshared(setup, moved)
            # The new shares are a guess, so the old ones are tried too.
            if fitting := [found for way in (reshared, moved) if (found := _first(way, self._fits_devices))]:
                return min(fitting, key=lambda each: each.layout.cpu_expert_layers)
            setup = reshared[-1]
        if flags.gpu_layers is None:
            if found := self._fewer_layers(setup):
                return found
            if flags.draft_gpu_layers is None and (
                found := self._fewer_layers(_with(setup, draft_gpu_layers=0))
            ):
                return found
        if self._may_shorten and (found := _first(_shorter(setup, _LEAST_CONTEXT), self._fits_devices)):
            return found
        short = next(
            each.name for each in self._devices if self._needs(setup, each.name) > self.room[each.name]
        )
        remedies = []
        if found := _first(_shorter(setup, _STEP), self._fits_devices):
            remedies.append(f"-c to {found.context_size}")
        if found := self._fewer_layers(setup):
            remedies.append(f"-ngl to {found.layout.gpu_layers}")
        remedy = f"Lower {', or '.join(remedies)}" if remedies else "Use -ngl 0 and -ngld 0, with no -ot"
        raise self._refusal(setup, short, f"{remedy}, which would fit")

    def onto_host(self, setup: LoadPlan) -> LoadPlan:
        if self._fits_host(setup):
            return setup
        if sizing.has_choice_of_cache(self._estimate.pair.target):
            setup = replace(setup, small_cache=True)
            if self._fits_host(setup):
                return setup
        # Weights that can never fit are read from their file on every pass. That is slow, but it runs.
        mapped = not self._fits_host(replace(setup, context_size=min(setup.context_size, _LEAST_CONTEXT)))
        fits = partial(self._fits_host, mapped=mapped)
        found = setup if fits(setup) else _first(_shorter(setup, _STEP), fits)
        if found is None:
            least = replace(setup, context_size=min(setup.context_size, _STEP))
            remedy = "Free some, or use a smaller model, --no-draft, or a lower -np or -ub for serve"
            raise self._refusal(least, HOST, remedy)
        if found is not setup and not self._may_shorten:
            raise self._refusal(setup, HOST, f"Lower -c to {found.context_size}, which would fit")
        if not mapped:
            return found
        if self._may_shorten:  # whatever the cache leaves holds weights
            found = replace(found, context_size=min(found.context_size, _CONTEXT_WORTH_LAYERS // 2))
        logger.warning(
            "This needs about %s of memory and %s is free, so weights are read from disk as it runs, which "
            "is slow. A smaller quantisation would fit better.",
            *map(describe_size, (self._needs(found, HOST), self.room[HOST])),
        )
        return _with(found, placement=replace(found.layout.placement, stays_mapped=True))

    def _refusal(self, setup: LoadPlan, name: str, remedy: str) -> Eagle3Error:
        return Eagle3Error(
            f"With a context of {setup.context_size} tokens this needs about "
            f"{describe_size(self._needs(setup, name))} of {'memory' if name == HOST else name}, and "
            f"{describe_size(self.room[name])} is free. {remedy}. --fit off tries anyway."
        )


def _announce(asked: LoadPlan, setup: LoadPlan) -> None:
    changes = [
        f"{flag} {new}"
        for flag, old, new in (
            ("-c", asked.context_size, setup.context_size),
            ("-ngl", asked.layout.gpu_layers, setup.layout.gpu_layers),
            ("-ngld", asked.layout.draft_gpu_layers, setup.layout.draft_gpu_layers),
            ("--n-cpu-moe", asked.layout.cpu_expert_layers, setup.layout.cpu_expert_layers),
        )
        if new != old
    ]
    if changes:
        logger.info("To fit the free memory, this runs with %s.", " ".join(changes))
    if setup.small_cache:
        logger.info("Memory is short, so sliding-window layers keep only their window, and drafts are chains")


def fit_memory(
    files: ModelFiles, blueprint: Blueprint, layout: DeviceLayout, flags: DeviceFlags, ctx_size: int | None
) -> MemoryFit:
    """Nothing large is allocated or read. What was asked for outright is kept, or refused."""
    with ExitStack() as stack:
        estimate = Estimator(files, blueprint, layout, stack)
        target, contexts = estimate.pair.target, blueprint.capacity(estimate.pair).contexts
        size = sizing.wanted_context_size(target, ctx_size)
        asked = setup = LoadPlan(layout, size, sizing.wants_small_cache(target, contexts * size))
        fitter = _Fitter(estimate, flags, may_shorten=ctx_size is None)
        setup = fitter.share_out(setup)
        if flags.fit:
            setup = fitter.onto_host(fitter.onto_devices(setup))
        _announce(asked, setup)
        return MemoryFit(setup, estimate(setup), fitter.room)
