"""Fits what the flags leave open to the free memory: first the context size, and then the offload."""

import logging
import math
import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.files.inputs import MIB, describe_size
from eagle3_gguf.config.engine_config import EngineConfig
from eagle3_gguf.llama.devices import HOST, Device
from eagle3_gguf.llama.footprint import CACHE, COMPUTE, DRAFTER, PARTS, WEIGHTS, Footprint
from eagle3_gguf.loading import sizing
from eagle3_gguf.loading.estimate import LoadPlan, MemoryEstimator
from eagle3_gguf.loading.layer_split import layer_counts, layer_sizes
from eagle3_gguf.loading.layout import EXPERTS, DeviceLayout
from eagle3_gguf.loading.pair import ModelFiles
from eagle3_gguf.system.memory import available_memory

_CONTEXT_STEP = 256  # llama.cpp rounds a KV cache up to a multiple of this many tokens.
_MIN_CONTEXT = 512
_CONTEXT_WORTH_LAYERS = 4096  # Below this size, layers leave a GPU before the context shrinks further.
_CONTEXT_KEPT = 0.75  # A drafter that the user did not ask for must leave this much of the context.
# This much of the host's memory stays free, for requests and for the estimate's error.
_SPARE_SHARE, _MAX_SPARE = 0.1, 512e6
# llama.cpp leaves this much of a device free, since drivers and their libraries allocate pools of their own.
_DEVICE_SPARE = 1024 * MIB

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class MemoryFit:
    """The plan that fits, what it takes on each device, and the bytes that each device could give."""

    setup: LoadPlan
    footprint: Footprint
    room: dict[str, float]


class _NoRoomError(Eagle3Error):
    """No plan that the flags allow fits the memory."""


def fit_to_memory(files: ModelFiles, config: EngineConfig, layout: DeviceLayout) -> MemoryFit:
    """Finds the largest plan that fits, without allocating. What a flag sets is kept, or else refused."""
    asked, fit = _fit(files, config, layout)
    _announce(asked, fit)
    return fit


def fit_with_room_to_spare(files: ModelFiles, config: EngineConfig, layout: DeviceLayout) -> MemoryFit | None:
    """Fits a target with a drafter that it can do without. Returns None if the drafter would crowd it.

    The drafter may shorten the context a little, but must not move any of the target off its device.
    """
    try:
        asked, fit = _fit(files, config, layout)
    except _NoRoomError:
        return None
    plan = fit.setup
    if _concessions(plan) != _concessions(asked) or plan.context_size < _CONTEXT_KEPT * asked.context_size:
        alone = _fit(replace(files, drafter=None), config, layout)[1].setup
        is_crowded = _concessions(plan) != _concessions(alone) or plan.layout.placement.stays_mapped
        if is_crowded or plan.context_size < _CONTEXT_KEPT * alone.context_size:
            return None
    _announce(asked, fit)
    return fit


def fits_beside(
    files: ModelFiles, config: EngineConfig, layout: DeviceLayout, loaded: list[MemoryFit]
) -> bool:
    """Returns whether the plan that the flags ask for fits, beside some models that are `loaded`."""
    try:
        asked, fit = _fit(files, config, layout)
    except _NoRoomError:
        return False
    if _concessions(fit.setup) != _concessions(asked) or fit.setup.context_size < asked.context_size:
        return False
    # The system counts mapped weights and unused buffers as free memory. So all the models together must
    # also fit in the most room that any of them has seen.
    fits = [*loaded, fit]
    taken = sum((each.footprint for each in loaded), fit.footprint)
    return all(
        sum(taken[name, part] for part in PARTS) <= max(each.room.get(name, 0) for each in fits)
        for name in fit.room
    )


def require_room_alone(
    files: ModelFiles, config: EngineConfig, layout: DeviceLayout, loaded: list[MemoryFit]
) -> None:
    """Refuses models that would not fit even after all those that are `loaded` had been unloaded."""
    _fit(files, config, layout, unloading=loaded)


def _concessions(plan: LoadPlan) -> tuple[object, ...]:
    """Returns the choices by which a plan saves memory at the cost of the target's speed."""
    layout = plan.layout
    return layout.gpu_layers, layout.cpu_expert_layers, layout.placement.stays_mapped, plan.small_cache


def _fit(
    files: ModelFiles, config: EngineConfig, layout: DeviceLayout, unloading: Iterable[MemoryFit] = ()
) -> tuple[LoadPlan, MemoryFit]:
    """Returns the plan that the flags ask for, and the one that fits. `unloading` counts as free memory."""
    with ExitStack() as stack:
        estimate = MemoryEstimator(files, config, layout, stack)
        target = estimate.pair.target
        contexts = sizing.choose_capacity(target, estimate.pair.taps, config.parallel).contexts
        size = sizing.wanted_context_size(target, config.ctx_size)
        asked = LoadPlan(layout, size, sizing.wants_small_cache(target, contexts * size))
        fitter = _Fitter(estimate, config)
        for each in unloading:
            for name in fitter.room:
                fitter.room[name] += sum(each.footprint[name, part] for part in PARTS)
        plan = fitter.split_layers(asked)
        if config.devices.fit:
            plan = fitter.onto_host(fitter.onto_devices(plan))
        return asked, MemoryFit(plan, estimate(plan), fitter.room)


def _less_spare(free: float) -> float:
    return free - min(_SPARE_SHARE * free, _MAX_SPARE)


def _device_room(free: float) -> float:
    """Returns the bytes that a device can give. A small one still gives half of what it has."""
    return max(free - _DEVICE_SPARE, free / 2)


def _first(candidates: Iterable[LoadPlan], fits: Callable[[LoadPlan], bool]) -> LoadPlan | None:
    """Returns the first plan that fits, by bisection. Each must take less memory than the one before."""
    ordered = list(candidates)
    if not (ordered and fits(ordered[-1])):
        return None
    return ordered[bisect_left(ordered, True, hi=len(ordered) - 1, key=fits)]


def _shorter(plan: LoadPlan, shortest: int) -> Iterator[LoadPlan]:
    sizes = range((plan.context_size - 1) // _CONTEXT_STEP * _CONTEXT_STEP, shortest - 1, -_CONTEXT_STEP)
    return (replace(plan, context_size=size) for size in sizes)


def _with_layout(plan: LoadPlan, **changes: object) -> LoadPlan:
    return replace(plan, layout=replace(plan.layout, **changes))  # type: ignore[arg-type]


def _with_split(plan: LoadPlan, split: tuple[float, ...]) -> LoadPlan:
    return _with_layout(plan, placement=replace(plan.layout.placement, split=split))


class _Fitter:
    """Shrinks a plan until it fits the memory that was free when the fitter was made."""

    def __init__(self, estimate: MemoryEstimator, config: EngineConfig) -> None:
        self._estimate, self._flags, self._may_shorten = estimate, config.devices, config.ctx_size is None
        target, drafter = estimate.pair.target, estimate.pair.drafter
        self._layers = len(target.layer_devices)  # with the head
        self._has_experts = any(re.search(EXPERTS, name) for name in target.header.tensors)
        self._target_devices = target.devices
        self._devices: list[Device] = list(
            dict.fromkeys((*target.devices, *(drafter.devices if drafter else ())))
        )
        self.room = {HOST: _less_spare(available_memory())}
        self.room |= {device.name: _device_room(device.free) for device in self._devices}

    def _needs(self, plan: LoadPlan, name: str, *, mapped: bool = False) -> int:
        """Returns the bytes on one device. `mapped` leaves out the weights that can stay in their file."""
        names = {name, *(each.name for each in self._devices if name == HOST and each.uses_host_memory)}
        sizes = self._estimate(plan).items()
        return sum(size for key, size in sizes if key[0] in names and not (mapped and key == (HOST, WEIGHTS)))

    def _cache_bytes(self, plan: LoadPlan) -> int:
        return sum(size for (_, part), size in self._estimate(plan).items() if part == CACHE)

    def _fits_devices(self, plan: LoadPlan) -> bool:
        return all(self._needs(plan, each.name) <= self.room[each.name] for each in self._devices)

    def _fits_host(self, plan: LoadPlan, *, mapped: bool = False) -> bool:
        return self._needs(plan, HOST, mapped=mapped) <= self.room[HOST]

    def _rooms(self, plan: LoadPlan) -> list[float]:
        """Returns the bytes that each device has for the target's layers, if the split is ours to choose."""
        footprint = self._estimate(plan)
        names = [each.name for each in self._target_devices]
        rooms = [
            max(self.room[name] - footprint[name, DRAFTER] - footprint[name, COMPUTE], 0) for name in names
        ]
        return rooms if not self._flags.split and len(rooms) > 1 and 0 < sum(rooms) < math.inf else []

    def split_layers(self, plan: LoadPlan) -> LoadPlan:
        """Splits the layers among the devices in proportion to their free memory."""
        if not (rooms := self._rooms(plan)):
            return plan
        return _with_split(plan, tuple(round(each / sum(rooms), 2) for each in rooms))

    def _split_again(self, plan: LoadPlan, moved: list[LoadPlan]) -> list[LoadPlan]:
        """Gives the first devices more layers, since the first layers are small without their experts."""
        if not (rooms := self._rooms(plan)):
            return moved
        cache = self._cache_bytes(plan)
        sizes = partial(layer_sizes, self._estimate.pair.target.header, self._layers, cache_bytes=cache)
        return [
            _with_split(each, layer_counts(sizes(each.layout.cpu_expert_layers), rooms)) for each in moved
        ]

    def _fewer_layers(self, plan: LoadPlan) -> LoadPlan | None:
        now = plan.layout.gpu_layers if 0 <= plan.layout.gpu_layers < self._layers else self._layers
        return _first(
            (_with_layout(plan, gpu_layers=count) for count in range(now - 1, -1, -1)), self._fits_devices
        )

    def onto_devices(self, plan: LoadPlan) -> LoadPlan:
        """Fits the GPUs and workers. The drafter stays on its device while any of the target can leave."""
        if self._fits_devices(plan):
            return plan
        if sizing.can_use_small_cache(self._estimate.pair.target):
            # A context that is little longer than the window would give up its trees for nothing.
            plan = min(plan, replace(plan, small_cache=True), key=self._cache_bytes)
            if self._fits_devices(plan):
                return plan
        flags = self._flags
        if self._may_shorten:
            if found := _first(_shorter(plan, _CONTEXT_WORTH_LAYERS), self._fits_devices):
                return found
            plan = replace(plan, context_size=min(plan.context_size, _CONTEXT_WORTH_LAYERS))
        # Experts are most of the weights and little of the work, so they leave before whole layers do.
        if self._has_experts and flags.gpu_layers is flags.cpu_expert_layers is None:
            moved = [_with_layout(plan, cpu_expert_layers=count) for count in range(1, self._layers)]
            resplit = self._split_again(plan, moved)
            # The new split is a guess, so the old one is tried too.
            if fitting := [found for way in (resplit, moved) if (found := _first(way, self._fits_devices))]:
                return min(fitting, key=lambda each: each.layout.cpu_expert_layers)
            plan = resplit[-1]
        if flags.gpu_layers is None:
            if found := self._fewer_layers(plan):
                return found
            if flags.draft_gpu_layers is None and (
                found := self._fewer_layers(_with_layout(plan, draft_gpu_layers=0))
            ):
                return found
        if self._may_shorten and (found := _first(_shorter(plan, _MIN_CONTEXT), self._fits_devices)):
            return found
        full = next(
            each.name for each in self._devices if self._needs(plan, each.name) > self.room[each.name]
        )
        remedies = []
        if found := _first(_shorter(plan, _CONTEXT_STEP), self._fits_devices):
            remedies.append(f"-c to {found.context_size}")
        if found := self._fewer_layers(plan):
            remedies.append(f"-ngl to {found.layout.gpu_layers}")
        remedy = f"Lower {', or '.join(remedies)}" if remedies else "Use -ngl 0 and -ngld 0, with no -ot"
        raise self._refusal(plan, full, f"{remedy}, which would fit")

    def onto_host(self, plan: LoadPlan) -> LoadPlan:
        """Fits the main memory."""
        if self._fits_host(plan):
            return plan
        if sizing.can_use_small_cache(self._estimate.pair.target):
            plan = replace(plan, small_cache=True)
            if self._fits_host(plan):
                return plan
        # Weights that can never fit are read from their file on every pass. That is slow, but it runs.
        mapped = not self._fits_host(replace(plan, context_size=min(plan.context_size, _MIN_CONTEXT)))
        fits = partial(self._fits_host, mapped=mapped)
        found = plan if fits(plan) else _first(_shorter(plan, _CONTEXT_STEP), fits)
        if found is None:
            smallest = replace(plan, context_size=min(plan.context_size, _CONTEXT_STEP))
            remedy = "Free some, or use a smaller model, --no-draft, or a lower -np or -ub for serve"
            raise self._refusal(smallest, HOST, remedy)
        if found is not plan and not self._may_shorten:
            raise self._refusal(plan, HOST, f"Lower -c to {found.context_size}, which would fit")
        if not mapped:
            return found
        if self._may_shorten:  # The memory that the KV cache leaves will hold weights.
            found = replace(found, context_size=min(found.context_size, _CONTEXT_WORTH_LAYERS // 2))
        return _with_layout(found, placement=replace(found.layout.placement, stays_mapped=True))

    def _refusal(self, plan: LoadPlan, name: str, remedy: str) -> Eagle3Error:
        return _NoRoomError(
            f"With a context of {plan.context_size} tokens this needs about "
            f"{describe_size(self._needs(plan, name))} of {'memory' if name == HOST else name}, and "
            f"{describe_size(self.room[name])} is free. {remedy}. --fit off tries anyway."
        )


def _announce(asked: LoadPlan, fit: MemoryFit) -> None:
    plan = fit.setup
    if plan.layout.placement.stays_mapped:
        needed = sum(size for (device, _), size in fit.footprint.items() if device == HOST)
        logger.warning(
            "This needs about %s of memory and %s is free, so weights are read from disk as it runs, which "
            "is slow. A smaller quantisation would fit better.",
            *map(describe_size, (needed, fit.room[HOST])),
        )
    changes = [
        f"{flag} {new}"
        for flag, old, new in (
            ("-c", asked.context_size, plan.context_size),
            ("-ngl", asked.layout.gpu_layers, plan.layout.gpu_layers),
            ("-ngld", asked.layout.draft_gpu_layers, plan.layout.draft_gpu_layers),
            ("--n-cpu-moe", asked.layout.cpu_expert_layers, plan.layout.cpu_expert_layers),
        )
        if new != old
    ]
    if changes:
        logger.info("To fit the free memory, this runs with %s.", " ".join(changes))
    if plan.small_cache:
        logger.info("Memory is short, so sliding-window layers keep only their window, and drafts are chains")
