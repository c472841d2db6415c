"""Works out which of a model's weights our kernels multiply, and by which path."""

from collections import Counter
from collections.abc import Iterable
from typing import Literal

from gguf import GGMLQuantizationType as TensorType

from eagle3_convert.readers.gguf_header import GgufHeader
from eagle3_gguf.kernels.backend import TYPES

Path = Literal["tuned", "general", "stock"]

_FLOAT_BLOCK = 16  # The length of a row must be a multiple of this, as in `src/nodes.c`.
_NOT_WEIGHTS = (TensorType.I8, TensorType.I16, TensorType.I32, TensorType.I64, TensorType.F64)


def bytes_by_path(header: GgufHeader) -> Counter[Path]:
    """Adds up the sizes of the matrices that a pass multiplies by."""
    sizes: Counter[Path] = Counter()
    is_tied = "output.weight" not in header.tensors
    for name, tensor in header.tensors.items():
        is_only_looked_up = name.endswith("embd.weight") and not (is_tied and name == "token_embd.weight")
        if len(tensor.shape) < 2 or name.endswith(".bias") or is_only_looked_up or tensor.type in _NOT_WEIGHTS:
            continue
        path: Path = "tuned" if tensor.type in TYPES else "general"
        sizes["stock" if tensor.shape[-1] % _FLOAT_BLOCK else path] += tensor.end - tensor.offset
    return sizes


def fractions_by_path(headers: Iterable[GgufHeader]) -> dict[Path, float]:
    """Returns the fraction of some models' multiplied weights that takes each path."""
    sizes = sum(map(bytes_by_path, headers), Counter[Path]())
    paths: tuple[Path, ...] = ("tuned", "general", "stock")
    return {path: sizes[path] / max(sizes.total(), 1) for path in paths}
