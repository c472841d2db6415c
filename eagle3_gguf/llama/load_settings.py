"""Fills in those of llama.cpp's model parameters that point into arrays which we must keep alive."""

import ctypes
from collections.abc import Mapping
from typing import Any

from eagle3_gguf.ggml import bindings
from eagle3_gguf.llama.devices import Device, Placement
from eagle3_gguf.process.library import lib


def metadata_overrides(changed: Mapping[str, int | bytes]) -> Any:
    """Returns the array of metadata that llama.cpp should take in place of the file's."""
    overrides = (lib.llama_model_kv_override * (len(changed) + 1))()  # An empty key ends the array.
    for override, (key, value) in zip(overrides, changed.items(), strict=False):
        override.key = key.encode()
        if isinstance(value, int):
            override.tag, override.value.val_i64 = lib.LLAMA_KV_OVERRIDE_TYPE_INT, value
        else:
            override.tag, override.value.val_str = lib.LLAMA_KV_OVERRIDE_TYPE_STR, value
    return overrides


class _TensorOverride(ctypes.Structure):
    _fields_ = (("pattern", ctypes.c_char_p), ("buffer_type", ctypes.c_void_p))


def place(params: Any, devices: tuple[Device, ...], placement: Placement) -> list[Any]:
    """Sets the devices, the split and the tensor overrides. Returns the arrays that `params` points into."""
    pointers = (ctypes.c_void_p * (len(devices) + 1))(*[device.pointer for device in devices])
    split = (ctypes.c_float * lib.llama_max_devices())(*placement.split)
    overrides = (_TensorOverride * (len(placement.overrides) + 1))()
    for override, (pattern, device) in zip(overrides, placement.overrides, strict=False):
        override.pattern = pattern.encode()
        override.buffer_type = device.buffer_type if device else bindings.call("backend_cpu_buffer_type")
    params.devices, params.tensor_split = ctypes.addressof(pointers), split
    params.tensor_buft_overrides = ctypes.addressof(overrides) if placement.overrides else None
    params.use_extra_bufts = not placement.stays_mapped
    return [pointers, split, overrides]
