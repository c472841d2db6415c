"""Builds one ggml graph, with named inputs and outputs."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from gguf import GGMLQuantizationType as TensorType

from eagle3_gguf.ggml.bindings import call, new_context, new_tensor

_MAX_NODES = 2048
_TYPES = {
    np.float32: TensorType.F32,
    np.float16: TensorType.F16,
    np.int32: TensorType.I32,
    np.int64: TensorType.I64,
}


class Port(NamedTuple):
    """An input or an output of a graph."""

    tensor: int
    dtype: type[np.generic]
    shape: tuple[int, ...]  # in NumPy's order


class GraphBuilder:
    """Calling it with the name of a ggml operation and its arguments adds a node, and returns that node."""

    def __init__(self) -> None:
        self._context = new_context()
        self.graph: int = call("new_graph_custom", self._context, _MAX_NODES, False)
        self.inputs: dict[str, Port] = {}
        self.outputs: dict[str, Port] = {}

    def __call__(self, operation: str, *arguments: Any) -> int:
        return int(call(operation, self._context, *arguments))

    def input(self, name: str, dtype: type[Any], *shape: int) -> int:
        """Returns the input of that name, which is made when it is first asked for."""
        if name not in self.inputs:
            self.inputs[name] = Port(new_tensor(self._context, _TYPES[dtype], shape), dtype, shape)
        return self.inputs[name].tensor

    def output(self, name: str, tensor: int, rows: int, columns: int) -> None:
        """Makes the graph compute a matrix of floats, and keep it."""
        call("set_output", tensor)
        self.compute(tensor)
        self.outputs[name] = Port(tensor, np.float32, (rows, columns))

    def compute(self, tensor: int) -> None:
        call("build_forward_expand", self.graph, tensor)

    def nodes(self) -> Iterator[int]:
        return (call("graph_node", self.graph, index) for index in range(call("graph_n_nodes", self.graph)))

    def close(self) -> None:
        call("free", self._context)
