"""Builds each shape of graph once, and runs it on one backend."""

import ctypes
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import ExitStack, closing
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as TensorType
from numpy.typing import NDArray

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.files.text import lossy_text
from eagle3_gguf.ggml.bindings import call, open_backend
from eagle3_gguf.graph.builder import GraphBuilder
from eagle3_gguf.graph.hardware import Hardware, free_later
from eagle3_gguf.kernels.backend import SHARES_THREADS
from eagle3_gguf.llama.batch import Rows
from eagle3_gguf.llama.clock import Clock
from eagle3_gguf.llama.output_arrays import floats_at
from eagle3_gguf.process.library import first_error, first_lines, metal_failure
from eagle3_gguf.process.llama_log import logging_call

# A description of a graph: the function that builds it, and that function's other arguments.
Recipe = tuple[Callable[..., None], tuple[Hashable, ...]]

_MAX_GRAPHS = 256
# Each row costs time on a CPU, so there only passes of more rows than a draft has are padded.
_EXACT_ROWS_ON_A_CPU, _ROW_MULTIPLE = 16, 8


class _Graph:
    """A graph that is ready to run. Its inputs lie end to end, so that one transfer sets them all."""

    def __init__(self, builder: GraphBuilder, alignment: int) -> None:
        self.builder, self.offsets, self.input_bytes = builder, {}, 0
        for name, port in builder.inputs.items():
            self.offsets[name] = self.input_bytes
            self.input_bytes += -(-call("nbytes", port.tensor) // alignment) * alignment
        self.inputs: dict[str, NDArray[Any]] = {}  # views of the host's copy
        self.on_host: dict[str, Rows] = {}  # views of the outputs, if the graph runs on the CPU


class GraphRunner:
    """Runs graphs that all work in the same memory, so a graph's outputs last until the next one runs."""

    def __init__(
        self, hardware: Hardware, threads: int, clock: Clock, stack: ExitStack, *, shares_threads: bool
    ) -> None:
        self._hardware, self._clock, self._flags = hardware, clock, SHARES_THREADS * shares_threads
        self._backend = open_backend(hardware.pointer, threads)
        stack.callback(call, "backend_free", self._backend)
        self._allocator = allocator = call("gallocr_new", hardware.buffer_type)
        free_later(stack, lambda: call("gallocr_free", allocator))
        self._alignment = call("backend_buft_get_alignment", hardware.buffer_type)
        self._graphs: dict[tuple[Hashable, ...], _Graph] = {}
        stack.callback(self._forget_graphs)
        self._last: _Graph | None = None
        self._fetched: dict[str, Rows] = {}
        self.passes = self.graphs_built = 0

    def padded(self, rows: int, most: int) -> int:
        """Returns the size of the graph that takes `rows` rows. On a device, a row of padding is free."""
        if self._hardware.device:
            return min(rows and 1 << (rows - 1).bit_length(), most)
        return rows if rows <= _EXACT_ROWS_ON_A_CPU else min(rows + -rows % _ROW_MULTIPLE, most)

    def missing_operation(self, recipes: Iterable[Recipe]) -> str | None:
        """Returns an operation that these graphs need and the device lacks. A CPU has them all."""
        for write, arguments in recipes if self._hardware.device else ():
            with closing(GraphBuilder()) as builder:
                write(builder, *arguments)
                for node in builder.nodes():
                    if not call("backend_dev_supports_op", self._hardware.pointer, node):
                        return lossy_text(call("op_desc", node))
        return None

    def reserve(self, largest: Iterable[Recipe], stack: ExitStack) -> tuple[int, int]:
        """Makes room for the given graphs. Returns the bytes of the working memory, and of the inputs."""
        hardware, working = self._hardware, 0
        with ExitStack() as builders:
            graphs = []
            for write, arguments in largest:
                write(builder := builders.enter_context(closing(GraphBuilder())), *arguments)
                graphs.append(_Graph(builder, self._alignment))
            input_bytes = max(graph.input_bytes for graph in graphs)
            self._inputs = hardware.allocate({"all": (TensorType.I8, (input_bytes,))}, stack)
            self._host_inputs = np.empty(0 if hardware.dry else input_bytes, np.uint8)
            self._host_address = self._host_inputs.ctypes.data
            for graph in graphs:
                self._place_inputs(graph)
                working = max(working, size := self._working_bytes(graph.builder.graph))
                if not (hardware.dry or call("gallocr_reserve", self._allocator, graph.builder.graph)):
                    raise hardware.out_of_memory(size)
        return working, input_bytes

    def _working_bytes(self, graph: int) -> int:
        allocator, size = call("gallocr_new", self._hardware.buffer_type), ctypes.c_size_t()
        call("gallocr_reserve_n_size", allocator, graph, None, None, ctypes.byref(size))
        call("gallocr_free", allocator)
        return size.value

    def _place_inputs(self, graph: _Graph) -> None:
        for name, port in graph.builder.inputs.items():
            self._hardware.place(port.tensor, self._inputs, graph.offsets[name])

    def _build(self, write: Callable[..., None], arguments: tuple[Hashable, ...]) -> _Graph:
        with ExitStack() as unless_kept:
            write(builder := unless_kept.enter_context(closing(GraphBuilder())), *arguments)
            self._place_inputs(graph := _Graph(builder, self._alignment))
            size = call("gallocr_get_buffer_size", self._allocator, 0)
            is_allocated = call("gallocr_reserve", self._allocator, builder.graph)
            # A smaller graph can be laid out worse than the largest, and then the working memory has moved.
            if (
                size != call("gallocr_get_buffer_size", self._allocator, 0)
                or len(self._graphs) >= _MAX_GRAPHS
            ):
                self._forget_graphs()
            if not (is_allocated and call("gallocr_alloc_graph", self._allocator, builder.graph)):
                raise self._hardware.out_of_memory(self._working_bytes(builder.graph))
            unless_kept.pop_all()
        for name, port in builder.inputs.items():
            graph.inputs[name] = np.ndarray(port.shape, port.dtype, self._host_inputs, graph.offsets[name])
        for name, port in () if self._hardware.device else builder.outputs.items():
            graph.on_host[name] = floats_at(call("get_data", port.tensor), *port.shape)
        self.graphs_built += 1
        return graph

    def _forget_graphs(self) -> None:
        self._last = None
        while self._graphs:
            self._graphs.popitem()[1].builder.close()

    def run(self, recipe: Recipe, inputs: Mapping[str, Any]) -> None:
        """Runs a graph. An input with too few rows is padded with its last, which repeats that row's work."""
        write, arguments = recipe
        if (graph := self._graphs.get(key := (write.__name__, *arguments))) is None:
            with logging_call():  # Ctrl-C waits, because the working memory may move meanwhile.
                graph = self._graphs[key] = self._build(write, arguments)
        self._last, self.passes = None, self.passes + 1
        for name, destination in graph.inputs.items():
            if (count := len(values := inputs[name])) == len(destination):
                destination[:] = values
            else:
                destination[:count], destination[count:] = values, values[-1]
        first_lines.clear()
        status, device = self._clock.call(self._compute, graph), self._hardware.device
        if status != 0 or (device and device.is_metal and metal_failure()):
            cause = first_error() or f"status {status}"
            raise Eagle3Error(
                f"The drafter's graph failed on {self._hardware.name} ({cause}). If memory ran out, lower -c "
                "or -ngld."
            )
        self._last, self._fetched = graph, dict(graph.on_host)

    def _compute(self, graph: _Graph) -> int:
        call("backend_tensor_set", self._inputs.tensors["all"], self._host_address, 0, graph.input_bytes)
        if kernels := self._hardware.kernels:
            return int(
                kernels.backend.compute(kernels.table, self._flags, self._backend, graph.builder.graph)
            )
        return int(call("backend_graph_compute", self._backend, graph.builder.graph))

    def output(self, name: str) -> Rows:
        """Returns an output of the last graph. From a device, it is copied when it is first asked for."""
        if self._last is None or name not in self._last.builder.outputs:
            raise ValueError(f"the last pass gave no {name}")
        if name not in self._fetched:
            port = self._last.builder.outputs[name]
            self._fetched[name] = rows = np.empty(port.shape, np.float32)
            self._clock.call(call, "backend_tensor_get", port.tensor, rows.ctypes.data, 0, rows.nbytes)
        return self._fetched[name]
