"""Builds the parts of `inspect`'s reports that are the same for every kind of model."""

import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.files.text import lossy_text
from eagle3_convert.readers.exl3 import with_exl3_decoded
from eagle3_convert.readers.gguf_header import Metadata
from eagle3_convert.readers.sources import Checkpoint
from eagle3_convert.readers.weights import Weight, open_weights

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


def refusal_report(error: Eagle3Error) -> Report:
    """Reports that a checkpoint does not convert, and why."""
    return {"converts": False, "problem": str(error), "runs_in_llama_server": False}


def checkpoint_size_report(
    checkpoint: Checkpoint, true_shapes: Mapping[str, tuple[int, ...]] | None = None
) -> Report:
    """Does `size_report` for a checkpoint.

    EXL3 pads its tensors. `true_shapes` gives their shapes without that, by names that lack `model.`.
    """
    weights = with_exl3_decoded(open_weights(checkpoint), checkpoint.config, checkpoint.argument)

    def shape_of(name: str, weight: Weight) -> tuple[int, ...]:
        if true_shapes and weight.padded_to:
            return true_shapes.get(name.removeprefix("model."), weight.shape)
        return weight.shape

    return size_report(
        ((name, shape_of(name, each), each.type) for name, each in weights.items()),
        sum(each.bytes for each in weights.values()),
    )
