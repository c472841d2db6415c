"""The devices that llama.cpp sees, and how a model is spread over them."""

import ctypes
import math
from collections.abc import Iterator, Sequence
from ctypes import c_bool, c_char_p, c_int, c_size_t
from dataclasses import dataclass, field

from eagle3_convert.files.text import lossy_text
from eagle3_gguf.config.limits import DEFAULT_CACHE_TYPE
from eagle3_gguf.ggml.bindings import call, cpu_name, gpu_devices
from eagle3_gguf.process.aborts import watch_for_aborts
from eagle3_gguf.process.library import DISCRETE_GPU, INTEGRATED_GPU, lib
from eagle3_gguf.process.llama_log import logging_call

HOST = "CPU"  # llama.cpp's name for the processor, and for its memory


class _Properties(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p), ("description", c_char_p), ("free", c_size_t), ("total", c_size_t),
        ("kind", c_int), ("identity", c_char_p), ("abilities", c_bool * 8),
    )  # fmt: skip


def _text(data: bytes) -> str:
    return lossy_text(data).strip()


@dataclass(frozen=True)
class Device:
    """A GPU, or a device of an RPC worker. `free` is its free memory when this object was made."""

    pointer: int = field(repr=False)
    name: str  # as --device takes it
    description: str
    backend: str
    kind: int
    identity: bytes | None  # the same under every backend that sees the card
    free: float = field(repr=False, compare=False)  # bytes, or infinity if the device does not say

    @classmethod
    def at(cls, pointer: int) -> "Device":
        watch_for_aborts()  # This is a device's first use, and even asking for its memory can fail.
        call("backend_dev_get_props", pointer, ctypes.byref(found := _Properties()))
        backend = _text(call("backend_reg_name", call("backend_dev_backend_reg", pointer)))
        free = found.free if found.total else math.inf
        return cls(
            pointer, _text(found.name), _text(found.description), backend, found.kind, found.identity, free
        )

    @property
    def is_remote(self) -> bool:
        return self.backend == "RPC"

    @property
    def is_metal(self) -> bool:
        return self.backend in ("Metal", "MTL")

    @property
    def uses_host_memory(self) -> bool:
        """Whether it uses main memory, as llama.cpp also assumes of a device that reports none."""
        return self.kind == INTEGRATED_GPU or self.is_metal or self.free == math.inf

    @property
    def buffer_type(self) -> int:
        return int(call("backend_dev_buffer_type", self.pointer))

    @property
    def buffer_name(self) -> str:
        """The name of its memory, as -ot takes it."""
        return _text(call("backend_buft_name", self.buffer_type))


def describe_devices(devices: Sequence[Device]) -> str:
    """Returns a description of the hardware that a model runs on, such as "CPU (AMD EPYC)"."""
    kinds = dict.fromkeys("RPC" if device.is_remote else "GPU" for device in devices)
    names = [device.description for device in devices] or [cpu_name()]
    return f"{' and '.join(kinds) or 'CPU'} ({', '.join(names)})"


def backend_names() -> list[str]:
    registries = (call("backend_reg_get", index) for index in range(call("backend_reg_count")))
    return [_text(call("backend_reg_name", each)) for each in registries]


def cpu_features() -> list[str]:
    """Returns the CPU features that llama.cpp was built for."""
    features = _text(lib.llama_print_system_info()).partition("CPU :")[2].split("|")
    return [each.split()[0] for each in features if each.strip().endswith("= 1")]


def gpu_pointers() -> dict[str, int]:
    """Returns the GPUs by name. Unlike `Device.at`, this does not make CUDA allocate on each card."""
    return {_text(call("backend_dev_name", each)): each for each in gpu_devices()}


def local_gpus() -> list[Device]:
    with logging_call():
        return list(map(Device.at, gpu_devices()))


def default_gpus() -> Iterator[Device]:
    """Yields the GPUs that llama.cpp would use: each card once, and integrated ones only as a last resort."""
    gpus, seen = local_gpus(), set()
    for gpu in [each for each in gpus if each.kind == DISCRETE_GPU] or gpus:
        is_usable = gpu.kind == DISCRETE_GPU or gpu.backend == gpus[0].backend
        if is_usable and (gpu.identity is None or gpu.identity not in seen):
            seen.add(gpu.identity)
            yield gpu


@dataclass(frozen=True)
class Placement:
    """Says where a model's weights and KV cache go, but not how many of its layers are offloaded."""

    devices: tuple[Device, ...] | None = None  # None stands for the default GPUs.
    split: tuple[float, ...] = ()  # each device's fraction of the layers; by default, of the free memory
    overrides: tuple[tuple[str, Device | None], ...] = ()  # -ot, in which None stands for the CPU
    flash_attention: bool | None = None
    cache_types: tuple[str, str] = (DEFAULT_CACHE_TYPE, DEFAULT_CACHE_TYPE)  # of a target's keys and values
    stays_mapped: bool = False  # If set, no weights are repacked, so they may exceed the memory.
    draft_graph: str | None = None  # the graph that runs a drafter, if the user has chosen one

    def devices_for(self, gpu_layers: int) -> tuple[Device, ...]:
        """Returns the devices in use. With nothing offloaded there are none, or prefill would use a GPU."""
        if not (gpu_layers or any(device for _, device in self.overrides)):
            return ()
        return tuple(default_gpus()) if self.devices is None else self.devices
