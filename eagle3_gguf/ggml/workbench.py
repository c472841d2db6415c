"""Runs single ggml operations outside any model, to time and to test kernels."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from eagle3_gguf.ggml.bindings import USAGE_WEIGHTS, call, new_context, new_tensor, open_backend


class Workbench:
    """Runs single operations on one device, outside any model. Shapes are in NumPy's order."""

    def __init__(self, device: int, threads: int, stack: ExitStack) -> None:
        self._stack = stack
        self.device = device
        self._backend = open_backend(device, threads)
        stack.callback(call, "backend_free", self._backend)

    def _context(self) -> int:
        context = new_context()
        self._stack.callback(call, "free", context)
        return context

    def _allocate(self, context: int, buffer_type: int | None) -> int:
        buffer = call(
            "backend_alloc_ctx_tensors_from_buft", context, buffer_type or call("backend_cpu_buffer_type")
        )
        if not buffer:
            raise MemoryError
        self._stack.callback(call, "backend_buffer_free", buffer)
        return int(buffer)

    def tensor(
        self, kind: int, shape: Sequence[int], buffer_type: int | None = None, *, is_weights: bool = False
    ) -> int:
        context = self._context()
        tensor = new_tensor(context, kind, shape)
        buffer = self._allocate(context, buffer_type)
        if is_weights:
            call("backend_buffer_set_usage", buffer, USAGE_WEIGHTS)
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
