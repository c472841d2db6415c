"""Turns the device flags into the devices of a target and of its drafter."""

import logging
import platform
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

from eagle3_convert.errors import Eagle3Error
from eagle3_gguf.config.device_flags import MAX_DEVICES, NO_DEVICE, DeviceFlags
from eagle3_gguf.llama.devices import HOST, Device, Placement, default_gpus, gpu_pointers
from eagle3_gguf.llama.model import ALL_LAYERS
from eagle3_gguf.llama.rpc_workers import connect
from eagle3_gguf.process.library import START_UP_ERROR

EXPERTS = r"\.ffn_(up|down|gate|gate_up)_(ch|)exps"  # This is llama.cpp's own pattern for experts' tensors.

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class DeviceLayout:
    """Says how many layers of each model are offloaded, and to which devices."""

    gpu_layers: int = ALL_LAYERS
    draft_gpu_layers: int = ALL_LAYERS
    placement: Placement = field(default_factory=Placement)
    draft_placement: Placement = field(default_factory=Placement)
    cpu_expert_layers: int = 0  # This many of the first layers keep their experts on the CPU.

    @property
    def target_placement(self) -> Placement:
        """The target's placement, with overrides for the experts that stay on the CPU."""
        layers = range(self.cpu_expert_layers if self.placement.devices_for(self.gpu_layers) else 0)
        groups = ("|".join(map(str, layers[first : first + 64])) for first in layers[::64])
        experts = tuple((rf"blk\.({group}){EXPERTS}", None) for group in groups)
        return replace(self.placement, overrides=self.placement.overrides + experts)


def _named(flag: str, names: Sequence[str], known: Mapping[str, int]) -> tuple[Device, ...]:
    by_name = {name.lower(): pointer for name, pointer in known.items()}
    if unknown := [name for name in names if name.lower() not in by_name]:
        choices = ", ".join([*known, NO_DEVICE])
        raise Eagle3Error(
            f"{flag} names {unknown[0]}, which this engine does not see. Choose from: {choices}. "
            "`eagle3-gguf doctor` says more."
        )
    return tuple(Device.at(by_name[name.lower()]) for name in names)


def _buffer(name: str, devices: Sequence[Device]) -> Device | None:
    """Returns the device that -ot names, or None for the CPU. Any other would abort llama.cpp."""
    by_name = {HOST: None} | {device.buffer_name: device for device in devices}
    for key, device in [*by_name.items(), *((device.name, device) for device in devices)]:
        if key.lower() == name.lower():
            return device
    raise Eagle3Error(
        f"-ot puts tensors in {name}, which is not a buffer of the target's devices. "
        f"Choose from: {', '.join(by_name)}."
    )


def _gpus_unless_named(flags: DeviceFlags) -> list[Device]:
    """Returns the GPUs to use without --device, and logs why there are none if the user would expect some."""
    gpus = list(default_gpus())
    if START_UP_ERROR and not gpus:
        logger.warning(
            "llama.cpp could not start the GPU (%s). Check its driver, or give -ngl 0.", START_UP_ERROR
        )
    # Metal is reported to abort on the AMD cards of Intel Macs.
    is_asked_for = flags.gpu_layers or flags.draft_gpu_layers
    if platform.machine() == "x86_64" and any(gpu.is_metal for gpu in gpus) and not is_asked_for:
        logger.info("On an Intel Mac, Metal is used only if -ngl or --device asks for it.")
        return [gpu for gpu in gpus if not gpu.is_metal]
    return gpus


def choose_layout(flags: DeviceFlags, stack: ExitStack) -> DeviceLayout:
    """Offloads every layer that the flags allow. RPC workers stay connected until `stack` closes."""
    remote = connect(flags.workers, stack)
    known = {device.name: device.pointer for device in remote} | gpu_pointers()
    if flags.devices is not None:
        devices = _named("--device", flags.devices, known)
    elif flags.gpu_layers == 0 and not (flags.draft_gpu_layers or flags.overrides):
        devices = ()
    else:
        devices = (*remote, *_gpus_unless_named(flags))
    # The drafter goes beside the target's head, which it may borrow, but not on a worker, where every depth
    # would be a round trip.
    draft_devices = tuple(device for device in devices if not device.is_remote)[-1:]
    if flags.draft_devices is not None:
        draft_devices = _named("--device-draft", flags.draft_devices, known)
    if len({*devices, *draft_devices}) > MAX_DEVICES:
        raise Eagle3Error(f"At most {MAX_DEVICES} devices can be used together. Choose some with --device.")
    if devices and any(flags.split[len(devices) :]):
        names = ", ".join(device.name for device in devices)
        raise Eagle3Error(f"--tensor-split has {len(flags.split)} shares, for {names}. Give one for each.")
    asked = {"-ngl": flags.gpu_layers, "-ngld": flags.draft_gpu_layers, "--tensor-split": flags.split}
    if not (known or START_UP_ERROR) and (idle := [flag for flag, value in asked.items() if value]):
        logger.warning("This build of llama-cpp-python sees no GPU, so %s has no effect.", " or ".join(idle))
    layers = ALL_LAYERS if flags.gpu_layers is None else flags.gpu_layers
    overrides = tuple((pattern, _buffer(name, devices)) for pattern, name in flags.overrides)
    return DeviceLayout(
        layers,
        layers if flags.draft_gpu_layers is None else flags.draft_gpu_layers,
        Placement(devices, flags.split[: len(devices)], overrides, flags.flash_attention, flags.cache_types),
        Placement(draft_devices, flash_attention=flags.flash_attention, draft_graph=flags.draft_graph),
        flags.cpu_expert_layers or 0,
    )
