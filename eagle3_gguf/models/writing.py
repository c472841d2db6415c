"""Writes a checkpoint as a GGUF of any weight type, quantising with llama.cpp where the converter cannot."""

import logging
from pathlib import Path

from eagle3_convert import convert_drafter, convert_target
from eagle3_convert.drafters.overrides import NO_OVERRIDES, Overrides
from eagle3_convert.errors import Eagle3Error
from eagle3_convert.files.outputs import atomic_output, scratch_file
from eagle3_convert.readers.sources import Checkpoint, Source
from eagle3_convert.writers.writer import DEFAULT_OUTPUT_TYPE, OUTPUT_TYPES

logger = logging.getLogger(__name__)


def quantisation_of(checkpoint: Checkpoint) -> str:
    """Returns the weight type that the model argument's tag asks for, or else the default."""
    return checkpoint.quantisation or DEFAULT_OUTPUT_TYPE.upper()


def default_file_name(checkpoint: Checkpoint, detail: str | None = None) -> str:
    return f"{checkpoint.name[:60]}-{detail or quantisation_of(checkpoint)}.gguf"


def write_converted(
    checkpoint: Checkpoint,
    target: Source | None,
    output: Path,
    quantisation: str,
    overrides: Overrides = NO_OVERRIDES,
) -> None:
    """Converts a drafter for `target`, or a full model if there is no `target`."""
    if target is not None:
        convert_drafter(checkpoint, target, output, quantisation, overrides)
    elif quantisation.lower() in OUTPUT_TYPES:
        convert_target(checkpoint, output, quantisation)
    else:
        convert_and_quantise(checkpoint, output, quantisation)


def convert_and_quantise(
    checkpoint: Checkpoint, output: Path, quantisation: str, imatrix: Path | None = None
) -> None:
    """Converts a full model to a type that only llama.cpp can write."""
    from eagle3_gguf.models.quantize import QUANTISATIONS, quantize  # Only this route loads llama.cpp.

    if quantisation not in QUANTISATIONS:
        known = ", ".join(dict.fromkeys([*(name.upper() for name in OUTPUT_TYPES), *QUANTISATIONS]))
        raise Eagle3Error(f"Cannot convert to {quantisation}. Choose one of: {known}.")
    with atomic_output(output) as partial, scratch_file(partial) as f16_file:
        convert_target(checkpoint, f16_file, "f16")
        logger.info("Quantising %s to %s", checkpoint.name, quantisation)
        quantize(f16_file, partial, quantisation, imatrix)
