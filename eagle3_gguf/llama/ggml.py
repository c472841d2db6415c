"""The few calls into ggml itself, which llama-cpp-python does not bind."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from eagle3_gguf.llama.library import lib

CPU_DEVICE_TYPE = 0
_GPU_DEVICE_TYPES = (1, 2)  # with memory of its own, and integrated
_CONTEXT_BYTES = 1 << 20


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


_P = c_void_p
# The result, then the arguments.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "backend_alloc_ctx_tensors_from_buft": (_P, _P, _P),
    "backend_buffer_free": (None, _P),
    "backend_cpu_buffer_type": (_P,),
    "backend_dev_backend_reg": (_P, _P),
    "backend_dev_buffer_type": (_P, _P),
    "backend_dev_by_type": (_P, c_int),
    "backend_dev_count": (c_size_t,),
    "backend_dev_description": (c_char_p, _P),
    "backend_dev_get": (_P, c_size_t),
    "backend_dev_init": (_P, _P, c_char_p),
    "backend_dev_supports_op": (c_bool, _P, _P),
    "backend_dev_type": (c_int, _P),
    "backend_free": (None, _P),
    "backend_graph_compute": (c_int, _P, _P),
    "backend_reg_dev_get": (_P, _P, c_size_t),
    "backend_reg_get_proc_address": (_P, _P, c_char_p),
    "backend_register": (None, _P),
    "backend_tensor_get": (None, _P, _P, c_size_t, c_size_t),
    "backend_tensor_set": (None, _P, _P, c_size_t, c_size_t),
    "build_forward_expand": (None, _P, _P),
    "flash_attn_ext": (_P, _P, _P, _P, _P, _P, c_float, c_float, c_float),
    "flash_attn_ext_add_sinks": (None, _P, _P),
    "free": (None, _P),
    "get_rows": (_P, _P, _P, _P),
    "init": (_P, _InitParams),
    "mul_mat": (_P, _P, _P, _P),
    "nbytes": (c_size_t, _P),
    "new_graph": (_P, _P),
    "new_tensor": (_P, _P, c_int, c_int, ctypes.POINTER(c_int64)),
}


def address(name: str) -> int | None:
    """Found by way of libllama. The package holds several copies of ggml, each with its own backends, and
    this reaches the one in use."""
    return ctypes.cast(lib.llama_cpp._lib[f"ggml_{name}"], c_void_p).value


@cache
def _function(name: str) -> Any:
    return ctypes.CFUNCTYPE(*_SIGNATURES[name])(address(name) or 0)


def call(name: str, *arguments: Any) -> Any:
    return _function(name)(*arguments)


def cpu_device() -> int:
    return int(call("backend_dev_by_type", CPU_DEVICE_TYPE))


def _describe(device: int) -> str:
    return str(call("backend_dev_description", device).decode(errors="replace")).strip()


def cpu_name() -> str:
    return _describe(cpu_device())


def gpu_names() -> list[str]:
    devices = (call("backend_dev_get", index) for index in range(call("backend_dev_count")))
    return [_describe(device) for device in devices if call("backend_dev_type", device) in _GPU_DEVICE_TYPES]


def backend_api_version() -> int:
    return c_int.from_address(call("backend_dev_backend_reg", cpu_device())).value


def _extension(device: int, name: str) -> int | None:
    found: int | None = call(
        "backend_reg_get_proc_address", call("backend_dev_backend_reg", device), name.encode()
    )
    return found


def cpu_buffer_types() -> list[int]:
    """Where llama.cpp may put a weight for its own kernels, in its order of preference."""
    types: list[int] = []
    if found := _extension(cpu_device(), "ggml_backend_dev_get_extra_bufts"):
        extras = ctypes.CFUNCTYPE(ctypes.POINTER(_P), _P)(found)(cpu_device())
        while extras and extras[len(types)]:
            types.append(extras[len(types)])
    return [*types, call("backend_cpu_buffer_type")]


class Workbench:
    """Runs single operations on one device, outside any model. Shapes are in NumPy's order."""

    def __init__(self, device: int, threads: int, stack: ExitStack) -> None:
        self._stack = stack
        self.device = device
        self._backend = call("backend_dev_init", device, None)
        stack.callback(call, "backend_free", self._backend)
        if set_threads := _extension(device, "ggml_backend_set_n_threads"):
            ctypes.CFUNCTYPE(None, _P, c_int)(set_threads)(self._backend, threads)

    def _context(self) -> int:
        context = int(call("init", _InitParams(_CONTEXT_BYTES, None, True)))
        self._stack.callback(call, "free", context)
        return context

    def _allocate(self, context: int, buffer_type: int | None) -> None:
        buffer = call(
            "backend_alloc_ctx_tensors_from_buft", context, buffer_type or call("backend_cpu_buffer_type")
        )
        if not buffer:
            raise MemoryError
        self._stack.callback(call, "backend_buffer_free", buffer)

    def tensor(self, kind: int, shape: Sequence[int], buffer_type: int | None = None) -> int:
        context = self._context()
        tensor = int(call("new_tensor", context, kind, len(shape), (c_int64 * len(shape))(*shape[::-1])))
        self._allocate(context, buffer_type)
        return tensor

    def fill(self, tensor: int, data: NDArray[Any]) -> int:
        if data.nbytes != call("nbytes", tensor):
            raise ValueError("the data is not the size of the tensor")
        data = np.ascontiguousarray(data)
        call("backend_tensor_set", tensor, data.ctypes.data, 0, data.nbytes)
        return tensor

    def operation(self, name: str, *arguments: Any) -> int:
        context = self._context()
        node = int(call(name, context, *arguments))
        self._allocate(context, None)
        return node

    def supports(self, node: int) -> bool:
        return bool(call("backend_dev_supports_op", self.device, node))

    def graph(self, node: int) -> int:
        graph = int(call("new_graph", self._context()))
        call("build_forward_expand", graph, node)
        return graph

    def run(self, graph: int) -> None:
        if call("backend_graph_compute", self._backend, graph) != 0:
            raise MemoryError

    def read(self, tensor: int) -> NDArray[np.uint8]:
        data = np.empty(call("nbytes", tensor), np.uint8)
        call("backend_tensor_get", tensor, data.ctypes.data, 0, data.nbytes)
        return data


@contextmanager
def workbench(device: int, threads: int = 1) -> Iterator[Workbench]:
    with ExitStack() as stack:
        yield Workbench(device, threads, stack)
