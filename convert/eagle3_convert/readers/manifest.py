"""Checks a checkpoint against the exact list of tensors that it must hold."""

from collections.abc import Sequence
from dataclasses import dataclass

from gguf import GGMLQuantizationType as TensorType

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.readers.exl3 import refuse_exl3
from eagle3_convert.readers.weights import EXL3, FLOAT_TYPES, FP8_TYPES, Weight

_MAX_PROBLEMS_SHOWN = 8


@dataclass(frozen=True)
class TensorEntry:
    """One tensor that a checkpoint must hold, and how it is written to the GGUF."""

    source: str  # its name in the checkpoint
    name: str  # its name in the GGUF
    shape: tuple[int, ...]
    rotary_head: int | None = None  # the head size, for q and k rows that must be interleaved
    rotated: int | None = None  # the number of a head's rows that RoPE rotates, if not all
    type: TensorType | None = None  # a matrix's type in the GGUF, if it overrides the output type
    stored_as: tuple[str, ...] = ()  # the types allowed in the checkpoint, if not floats


def check_manifest(entries: Sequence[TensorEntry], weights: dict[str, Weight], checkpoint: str) -> None:
    """Raises one error that names the tensors that are missing, extra, misshapen or of the wrong type."""
    refuse_exl3(weights, checkpoint)
    problems = []
    for entry in entries:
        weight = weights.get(entry.source)
        if weight is None:
            problems.append(f"{entry.source} is missing")
        elif not weight.fits(entry.shape):
            problems.append(f"{entry.source} has shape {list(weight.shape)} instead of {list(entry.shape)}")
        elif weight.type not in (entry.stored_as or (*FLOAT_TYPES, *FP8_TYPES, EXL3)):
            expected = ", ".join(entry.stored_as or FLOAT_TYPES)
            problems.append(f"{entry.source} has type {weight.type} instead of {expected}")
    unexpected = sorted(weights.keys() - {entry.source for entry in entries})
    problems = [f"{name} is unexpected" for name in unexpected[: _MAX_PROBLEMS_SHOWN // 2]] + problems
    problems += [f"{name} is unexpected" for name in unexpected[_MAX_PROBLEMS_SHOWN // 2 :]]
    if len(problems) > _MAX_PROBLEMS_SHOWN:
        problems[_MAX_PROBLEMS_SHOWN:] = [f"and {len(problems) - _MAX_PROBLEMS_SHOWN} more"]
    if unexpected:  # Damage takes tensors away, whereas another design adds them.
        raise Eagle3Error(
            f"{checkpoint} is a variant that is not supported, or has another model's config.json: "
            f"{'; '.join(problems)}. Use a model that was trained without the unexpected parts."
        )
    if problems:
        raise Eagle3Error(
            f"The tensors of {checkpoint} do not match its config.json: {'; '.join(problems)}. "
            "Use a complete checkpoint with its own config.json."
        )
