"""Works out which of a model's weights our kernels multiply, and by which path."""

from collections.abc import Container
from typing import Literal

from eagle3_convert.readers.gguf_header import GgufHeader
from eagle3_gguf.kernels.backend import TYPES
from eagle3_gguf.kernels.codebooks import CODEBOOK_TYPES
from eagle3_gguf.models.pass_size import multiplied_weights

ProductPath = Literal["tuned", "general", "stock"]

_ROW_MULTIPLE = 16  # `src/nodes.c` takes only rows whose length is a multiple of this.


def fractions_by_path(
    header: GgufHeader, on_host: Container[str], *, uses_our_kernels: bool
) -> dict[ProductPath, float]:
    """Returns the fraction of the bytes of `multiplied_weights` that takes each path.

    `on_host` names the weights that the CPU multiplies. The others are left to llama.cpp, on a device.
    """
    sizes: dict[ProductPath, int] = {"tuned": 0, "general": 0, "stock": 0}
    for name, tensor in multiplied_weights(header).items():
        path: ProductPath = "general" if tensor.type in CODEBOOK_TYPES else "tuned"
        is_ours = uses_our_kernels and tensor.type in TYPES and tensor.shape[-1] % _ROW_MULTIPLE == 0
        sizes[path if is_ours and name in on_host else "stock"] += tensor.end - tensor.offset
    return {path: size / max(sum(sizes.values()), 1) for path, size in sizes.items()}
