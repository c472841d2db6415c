"""A small graph that runs after a pass, on its device, and packs what the host wants into one transfer."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
from gguf import GGMLQuantizationType as TensorType

from eagle3_gguf.ggml.bindings import buffer_field, call, new_context
from eagle3_gguf.llama.batch import Rows

_MAX_NODES = 128


class DeviceTensor(NamedTuple):
    """A matrix of floats that a pass left on a device."""

    buffer: int
    address: int
    columns: int
    rows: int

    @classmethod
    def of(cls, tensor: int, columns: int, rows: int = 1) -> "DeviceTensor":
        return cls(buffer_field(tensor).value, call("get_data", tensor), columns, rows)


class DeviceTopK:
    """Ranks logits on one backend. It keeps its last graph for as long as llama.cpp reuses its own."""

    def __init__(self, backend: int) -> None:
        self._backend = backend
        self._allocator = call("gallocr_new", call("backend_get_default_buffer_type", backend))
        self._context = new_context()
        self._built_for: object = None
        self._graph = self._result = 0
        self._floats: Rows | None = None

    def start(self, states: Sequence[DeviceTensor], logits: DeviceTensor | None, count: int) -> Rows | None:
        """Starts the transfer, and returns its destination, or None if the backend cannot run the graph.

        The destination is filled once the backend is synchronised. It holds the states, and then for each row
        its `count` best tokens and, if there are several, their logits.
        """
        if not (states or logits):
            return None
        if (wanted := (states, logits, count)) != self._built_for:
            self._built_for = None
            self._floats = self._build(states, logits, count)
            self._built_for = wanted
        floats = self._floats
        if floats is None or call("backend_graph_compute_async", self._backend, self._graph) != 0:
            return None
        call("backend_tensor_get_async", self._backend, self._result, floats.ctypes.data, 0, floats.nbytes)
        return floats

    def _node(self, name: str, *arguments: int) -> int:
        return int(call(name, self._context, *arguments))

    def _leaf(self, source: DeviceTensor) -> int:
        """Returns a new tensor on the same data. The original would pull the whole pass into the graph."""
        tensor = self._node("new_tensor_2d", TensorType.F32, source.columns, source.rows)
        call("backend_tensor_alloc", source.buffer, tensor, source.address)
        return tensor

    def _ranking(self, source: DeviceTensor, count: int) -> int:
        logits = self._leaf(source)
        if count == 1:
            return self._node("cast", self._node("argmax", logits), TensorType.F32)
        tokens = self._node("top_k", logits, count)
        values = self._node(
            "get_rows", self._node("reshape_3d", logits, 1, source.columns, source.rows), tokens
        )
        halves = (
            self._node("cast", tokens, TensorType.F32),
            self._node("reshape_2d", values, count, source.rows),
        )
        return self._node("reshape_2d", self._node("concat", *halves, 0), 2 * count * source.rows, 1)

    def _build(self, states: Sequence[DeviceTensor], logits: DeviceTensor | None, count: int) -> Rows | None:
        call("reset", self._context)
        parts = [*map(self._leaf, states), *([self._ranking(logits, count)] if logits else [])]
        if len(parts) == len(states) == 1:  # One tensor is a single transfer already.
            return None
        self._result = reduce(lambda joined, part: self._node("concat", joined, part, 0), parts)
        call("set_output", self._result)
        self._graph = graph = self._node("new_graph_custom", _MAX_NODES, False)
        call("build_forward_expand", graph, self._result)
        nodes = [call("graph_node", graph, index) for index in range(call("graph_n_nodes", graph))]
        is_supported = all(call("backend_supports_op", self._backend, node) for node in nodes)
        if not (is_supported and call("gallocr_alloc_graph", self._allocator, graph)):
            return None
        return np.empty(call("nbytes", self._result) // 4, np.float32)

    def close(self) -> None:
        call("gallocr_free", self._allocator)
        call("free", self._context)
