"""Binds the functions of ggml that we call directly."""

import ctypes
from collections.abc import Sequence
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from typing import Any

from eagle3_convert.files.text import lossy_text
from eagle3_gguf.process.library import DISCRETE_GPU, INTEGRATED_GPU, ggml_address

CPU_DEVICE_TYPE = 0
USAGE_WEIGHTS = 1
_CONTEXT_BYTES = 1 << 20
_BUFFER_FIELD = 8  # the offset of `buffer` in a `ggml_tensor`

address = ggml_address


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


_P = c_void_p
# Each entry gives the type of the result, and then those of the arguments.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "add": (_P, _P, _P, _P),
    "argmax": (_P, _P, _P),
    "backend_alloc_ctx_tensors_from_buft": (_P, _P, _P),
    "backend_alloc_ctx_tensors_from_buft_size": (c_size_t, _P, _P),
    "backend_buffer_clear": (None, _P, c_int),
    "backend_buffer_free": (None, _P),
    "backend_buffer_get_base": (_P, _P),
    "backend_buffer_get_type": (_P, _P),
    "backend_buffer_set_usage": (None, _P, c_int),
    "backend_buft_alloc_buffer": (_P, _P, c_size_t),
    "backend_buft_get_alignment": (c_size_t, _P),
    "backend_buft_name": (c_char_p, _P),
    "backend_cpu_buffer_type": (_P,),
    "backend_dev_backend_reg": (_P, _P),
    "backend_dev_buffer_type": (_P, _P),
    "backend_dev_by_name": (_P, c_char_p),
    "backend_dev_by_type": (_P, c_int),
    "backend_dev_count": (c_size_t,),
    "backend_dev_description": (c_char_p, _P),
    "backend_dev_get": (_P, c_size_t),
    "backend_dev_get_props": (None, _P, _P),
    "backend_dev_init": (_P, _P, c_char_p),
    "backend_dev_name": (c_char_p, _P),
    "backend_dev_supports_buft": (c_bool, _P, _P),
    "backend_dev_supports_op": (c_bool, _P, _P),
    "backend_dev_type": (c_int, _P),
    "backend_free": (None, _P),
    "backend_get_default_buffer_type": (_P, _P),
    "backend_graph_compute": (c_int, _P, _P),
    "backend_graph_compute_async": (c_int, _P, _P),
    "backend_reg_by_name": (_P, c_char_p),
    "backend_reg_count": (c_size_t,),
    "backend_reg_dev_count": (c_size_t, _P),
    "backend_reg_dev_get": (_P, _P, c_size_t),
    "backend_reg_get": (_P, c_size_t),
    "backend_reg_get_proc_address": (_P, _P, c_char_p),
    "backend_reg_name": (c_char_p, _P),
    "backend_register": (None, _P),
    "backend_supports_op": (c_bool, _P, _P),
    "backend_synchronize": (None, _P),
    "backend_tensor_alloc": (c_int, _P, _P, _P),
    "backend_tensor_get": (None, _P, _P, c_size_t, c_size_t),
    "backend_tensor_get_async": (None, _P, _P, _P, c_size_t, c_size_t),
    "backend_tensor_set": (None, _P, _P, c_size_t, c_size_t),
    "build_forward_expand": (None, _P, _P),
    "cast": (_P, _P, _P, c_int),
    "concat": (_P, _P, _P, _P, c_int),
    "cont": (_P, _P, _P),
    "flash_attn_ext": (_P, _P, _P, _P, _P, _P, c_float, c_float, c_float),
    "flash_attn_ext_add_sinks": (None, _P, _P),
    "free": (None, _P),
    "gallocr_alloc_graph": (c_bool, _P, _P),
    "gallocr_free": (None, _P),
    "gallocr_get_buffer_size": (c_size_t, _P, c_int),
    "gallocr_new": (_P, _P),
    "gallocr_reserve": (c_bool, _P, _P),
    "gallocr_reserve_n_size": (None, _P, _P, _P, _P, _P),
    "get_data": (_P, _P),
    "get_name": (c_char_p, _P),
    "get_rows": (_P, _P, _P, _P),
    "get_type_traits": (_P, c_int),
    "glu_split": (_P, _P, _P, _P, c_int),
    "graph_n_nodes": (c_int, _P),
    "graph_node": (_P, _P, c_int),
    "init": (_P, _InitParams),
    "mul": (_P, _P, _P, _P),
    "mul_mat": (_P, _P, _P, _P),
    "mul_mat_id": (_P, _P, _P, _P, _P),
    "nbytes": (c_size_t, _P),
    "new_graph": (_P, _P),
    "new_graph_custom": (_P, _P, c_size_t, c_bool),
    "new_tensor": (_P, _P, c_int, c_int, ctypes.POINTER(c_int64)),
    "new_tensor_2d": (_P, _P, c_int, c_int64, c_int64),
    "op_desc": (c_char_p, _P),
    "permute": (_P, _P, _P, *[c_int] * 4),
    "prec_set_acc": (c_bool, _P, c_int),
    "relu": (_P, _P, _P),
    "reset": (None, _P),
    "reshape_2d": (_P, _P, _P, c_int64, c_int64),
    "reshape_3d": (_P, _P, _P, c_int64, c_int64, c_int64),
    "rms_norm": (_P, _P, _P, c_float),
    "rope_ext": (_P, _P, _P, _P, _P, *[c_int] * 3, *[c_float] * 6),
    "scale": (_P, _P, _P, c_float),
    "set_abort_callback": (_P, _P),
    "set_output": (None, _P),
    "set_rows": (_P, _P, _P, _P, _P),
    "sigmoid": (_P, _P, _P),
    "soft_max": (_P, _P, _P),
    "soft_max_add_sinks": (None, _P, _P),
    "soft_max_ext": (_P, _P, _P, _P, c_float, c_float),
    "sqr": (_P, _P, _P),
    "top_k": (_P, _P, _P, c_int),
    "view_2d": (_P, _P, _P, c_int64, c_int64, c_size_t, c_size_t),
    "view_3d": (_P, _P, _P, *[c_int64] * 3, *[c_size_t] * 3),
}


@cache
def _function(name: str) -> Any:
    return ctypes.CFUNCTYPE(*_SIGNATURES[name])(address(name) or 0)


def call(name: str, *arguments: Any) -> Any:
    """Calls the function `ggml_<name>`, which must be in the table above."""
    return _function(name)(*arguments)


def cpu_device() -> int:
    return int(call("backend_dev_by_type", CPU_DEVICE_TYPE))


def gpu_devices() -> list[int]:
    devices = (call("backend_dev_get", index) for index in range(call("backend_dev_count")))
    return [each for each in devices if call("backend_dev_type", each) in (DISCRETE_GPU, INTEGRATED_GPU)]


def describe_device(device: int) -> str:
    return lossy_text(call("backend_dev_description", device)).strip()


def cpu_name() -> str:
    return describe_device(cpu_device())


def new_context() -> int:
    """Returns a ggml context for tensors whose data is allocated elsewhere."""
    return int(call("init", _InitParams(_CONTEXT_BYTES, None, True)))


def new_tensor(context: int, kind: int, shape: Sequence[int]) -> int:
    """Returns a tensor with no data yet. The shape is in NumPy's order."""
    return int(call("new_tensor", context, kind, len(shape), (c_int64 * len(shape))(*shape[::-1])))


def buffer_field(tensor: int) -> c_size_t:
    """Returns the field of a tensor that holds the address of its buffer."""
    return c_size_t.from_address(tensor + _BUFFER_FIELD)


def open_backend(device: int, threads: int) -> int:
    """Returns a new backend of a device. The caller frees it."""
    backend = int(call("backend_dev_init", device, None))
    if set_threads := backend_extension(device, "ggml_backend_set_n_threads"):
        ctypes.CFUNCTYPE(None, c_void_p, c_int)(set_threads)(backend, threads)
    return backend


def add_rpc_server(endpoint: str) -> int | None:
    """Returns the registry of a worker's devices, or None if it cannot be reached."""
    add = call(
        "backend_reg_get_proc_address", call("backend_reg_by_name", b"RPC"), b"ggml_backend_rpc_add_server"
    )
    registry: int | None = ctypes.CFUNCTYPE(_P, c_char_p)(add)(endpoint.encode())
    return registry


def backend_api_version() -> int:
    return c_int.from_address(call("backend_dev_backend_reg", cpu_device())).value


def backend_extension(device: int, name: str) -> int | None:
    """Returns the address of an optional function of the device's backend."""
    found: int | None = call(
        "backend_reg_get_proc_address", call("backend_dev_backend_reg", device), name.encode()
    )
    return found


def cpu_buffer_types() -> list[int]:
    """Returns the buffers that llama.cpp may put a CPU weight in, in its order of preference."""
    types: list[int] = []
    if found := backend_extension(cpu_device(), "ggml_backend_dev_get_extra_bufts"):
        extras = ctypes.CFUNCTYPE(ctypes.POINTER(_P), _P)(found)(cpu_device())
        while extras and extras[len(types)]:
            types.append(extras[len(types)])
    return [*types, call("backend_cpu_buffer_type")]
