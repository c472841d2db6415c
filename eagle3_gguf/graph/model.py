"""Loads a drafter's weights for our own graph."""

from collections import Counter
from collections.abc import Collection
from contextlib import ExitStack
from pathlib import Path

from eagle3_convert.readers.gguf_header import GgufHeader
from eagle3_convert.readers.gguf_rows import EMBEDDING, GgufRows
from eagle3_gguf.ggml.bindings import USAGE_WEIGHTS, call
from eagle3_gguf.graph.hardware import Hardware, TensorSpec
from eagle3_gguf.graph.settings import LayerSettings
from eagle3_gguf.kernels.backend import TYPES
from eagle3_gguf.kernels.selection import kernels_for
from eagle3_gguf.llama.devices import HOST, Placement, describe_devices
from eagle3_gguf.llama.footprint import WEIGHTS, Footprint
from eagle3_gguf.llama.handle import Handle
from eagle3_gguf.process.llama_log import logging_call

_PACKED_MULTIPLE = 16  # Our kernels pack a matrix if it has this many rows, and a multiple of it as columns.


def load_weights(
    file: GgufRows, names: Collection[str], hardware: Hardware, stack: ExitStack
) -> tuple[dict[str, int], int]:
    """Loads some of a file's tensors until `stack` closes. Returns them by name, and their size."""
    specs: dict[str, TensorSpec] = {name: (file.tensor(name).type, file.tensor(name).shape) for name in names}
    packed: dict[str, TensorSpec] = {
        name: (kind, shape)
        for name, (kind, shape) in specs.items()
        if hardware.kernels and kind in TYPES and len(shape) == 2
        if shape[0] >= _PACKED_MULTIPLE and shape[1] % _PACKED_MULTIPLE == 0
    }
    groups = [({name: spec for name, spec in specs.items() if name not in packed}, hardware.buffer_type)]
    groups += [(packed, hardware.kernels.weights_type())] if hardware.kernels else []
    tensors, size = dict[str, int](), 0
    with hardware.selected():
        for allocation in (hardware.allocate(group, stack, kind) for group, kind in groups if group):
            call("backend_buffer_set_usage", allocation.buffer, USAGE_WEIGHTS)
            tensors, size = tensors | allocation.tensors, size + allocation.bytes
        for name in () if hardware.dry else names:
            data = file.raw(name)
            call("backend_tensor_set", tensors[name], data.ctypes.data, 0, data.nbytes)
    return tensors, size


class GraphModel(Handle):
    """The `DraftModel` of our graph. All of it goes to one device, but the embedding stays in its file."""

    has_head = False

    def __init__(
        self, path: Path, gpu_layers: int, *, header: GgufHeader, settings: LayerSettings,
        placement: Placement | None = None, stock_kernels: bool = False, dry: bool = False,
    ) -> None:  # fmt: skip
        self.path, self.header, self.settings, self.dry = path, header, settings, dry
        self.placement = placement or Placement()
        self.trained_context = header.count("context_length")
        self.devices = self.placement.devices_for(gpu_layers)[-1:]
        self.offloaded = bool(self.devices)
        kernels = None if stock_kernels or self.offloaded else kernels_for(header.tensors.values())
        self.hardware = Hardware(self.devices[0] if self.devices else None, kernels, dry)
        self.file = GgufRows(path, header)
        names = [name for name in header.tensors if name not in (EMBEDDING, "d2t")]
        with logging_call(), ExitStack() as stack:
            self.weights, size = load_weights(self.file, names, self.hardware, stack)
            super().__init__(stack.pop_all(), ExitStack.close)
        self.footprint: Footprint = Counter({(self.hardware.name, WEIGHTS): size})
        if embedding := header.tensors.get(EMBEDDING):
            self.footprint[HOST, WEIGHTS] += embedding.end - embedding.offset

    @property
    def device(self) -> str:
        return describe_devices(self.devices)
