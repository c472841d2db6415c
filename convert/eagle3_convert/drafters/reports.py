"""Builds the parts of `inspect`'s reports that are the same for every kind of model."""

import math
from collections.abc import Collection, Iterable
from typing import Any

from eagle3_convert.files.text import lossy_text
from eagle3_convert.readers.exl3 import with_exl3_decoded
from eagle3_convert.readers.gguf_header import Metadata
from eagle3_convert.readers.sources import Checkpoint
from eagle3_convert.readers.weights import open_weights

Report = dict[str, Any]

_BORROWABLE = {"token_embd.weight": "embedding", "output.weight": "head"}


def size_report(tensors: Iterable[tuple[str, tuple[int, ...], str]], size: int) -> Report:
    """Reports the parameter count, `size` in bytes and the matrices' types.

    Each item of `tensors` is a name, a shape and a type.
    """
    weights = [(shape, kind) for name, shape, kind in tensors if name not in ("d2t", "t2d")]
    types = sorted({kind for shape, kind in weights if len(shape) > 1})
    return {"parameters": sum(math.prod(shape) for shape, _ in weights), "bytes": size, "types": types}


def borrowed_parts(tensors: Collection[str]) -> list[str]:
    """Returns which of the embedding and the head a drafter lacks, and so takes from its target."""
    return [part for name, part in _BORROWABLE.items() if name not in tensors]


def plain_value(settings: Metadata, key: str, default: Any = None) -> Any:
    """Returns a metadata value as text or a finite number, or `default` if it is anything else."""
    value = settings[key].value if key in settings else default
    if isinstance(value, bytes):
        return lossy_text(value)
    return value if isinstance(value, int | float) and math.isfinite(value) else default


def checkpoint_size_report(checkpoint: Checkpoint) -> Report:
    weights = with_exl3_decoded(open_weights(checkpoint), checkpoint.config, checkpoint.argument)
    return size_report(
        ((name, each.shape, each.type) for name, each in weights.items()),
        sum(each.bytes for each in weights.values()),
    )
