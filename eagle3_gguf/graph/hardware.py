"""Says where a graph of ours runs, and allocates its lasting tensors there."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.files.inputs import describe_size
from eagle3_gguf.ggml.bindings import buffer_field, call, cpu_device, new_context, new_tensor
from eagle3_gguf.kernels.backend import Kernels
from eagle3_gguf.llama import stored_graphs
from eagle3_gguf.llama.devices import HOST, Device

TensorSpec = tuple[int, Sequence[int]]  # a type, and a shape in NumPy's order


@dataclass(frozen=True)
class Allocation:
    """Some tensors in one buffer."""

    tensors: dict[str, int]
    buffer: int
    bytes: int


@dataclass(frozen=True)
class Hardware:
    """One GPU or RPC device, or else the CPU with our kernels or llama.cpp's.

    If it is `dry`, it allocates nothing and only works out sizes.
    """

    device: Device | None
    kernels: Kernels | None
    dry: bool

    @property
    def name(self) -> str:
        return self.device.name if self.device else HOST

    @property
    def pointer(self) -> int:
        """The ggml device that computes."""
        if self.device:
            return self.device.pointer
        return self.kernels.backend.device if self.kernels else cpu_device()

    @property
    def buffer_type(self) -> int:
        return self.device.buffer_type if self.device else int(call("backend_cpu_buffer_type"))

    def selected(self) -> AbstractContextManager[None]:
        """Returns the scope in which our kernels answer ggml's questions."""
        return self.kernels.selected() if self.kernels else nullcontext()

    def can_read(self, tensor: int) -> bool:
        """Returns whether another model's tensor lies in memory that this hardware computes with."""
        buffer = buffer_field(tensor).value
        return bool(buffer) and bool(
            call("backend_dev_supports_buft", self.pointer, call("backend_buffer_get_type", buffer))
        )

    def allocate(
        self, specs: Mapping[str, TensorSpec], stack: ExitStack, buffer_type: int | None = None
    ) -> Allocation:
        """Allocates at least one tensor, until `stack` closes."""
        context, buffer_type = new_context(), buffer_type or self.buffer_type
        stack.callback(call, "free", context)
        tensors = {name: new_tensor(context, *spec) for name, spec in specs.items()}
        size = call("backend_alloc_ctx_tensors_from_buft_size", context, buffer_type)
        if self.dry:  # ggml's allocator passes over a tensor that has a buffer, even an empty one.
            buffer = call("backend_buft_alloc_buffer", buffer_type, 0)
            for tensor in tensors.values():
                buffer_field(tensor).value = buffer
        elif not (buffer := call("backend_alloc_ctx_tensors_from_buft", context, buffer_type)):
            raise self.out_of_memory(size)
        free_later(stack, lambda: call("backend_buffer_free", buffer))
        return Allocation(tensors, buffer, size)

    def place(self, tensor: int, allocation: Allocation, offset: int) -> None:
        """Lays a new tensor over a part of a buffer."""
        if self.dry:
            buffer_field(tensor).value = allocation.buffer
        else:
            address = call("backend_buffer_get_base", allocation.buffer) + offset
            call("backend_tensor_alloc", allocation.buffer, tensor, address)

    def out_of_memory(self, size: int) -> Eagle3Error:
        return Eagle3Error(
            f"{self.name} has no room for another {describe_size(size)} of the drafter. Lower -c, -np or "
            "--draft-window, or use a smaller quantisation."
        )


def free_later(stack: ExitStack, free: Callable[[], None]) -> None:
    """Frees a device's memory when `stack` closes. An RPC worker then drops all its stored graphs."""
    stack.callback(stored_graphs.forget)
    stack.callback(free)
