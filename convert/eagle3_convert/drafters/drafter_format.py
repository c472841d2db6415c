"""Defines the operations that each kind of drafter provides to the rest of the converter."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from eagle3_convert.drafters.overrides import Overrides
from eagle3_convert.drafters.reports import Report
from eagle3_convert.readers.gguf_header import GgufHeader, Metadata
from eagle3_convert.readers.sources import Checkpoint, Source
from eagle3_convert.targets.facts import TargetFacts


@dataclass(frozen=True, kw_only=True)
class DrafterFormat:
    """One row of the table in `eagle3_convert.formats`: a kind of drafter, and how to handle its files."""

    # The `general.architecture` of its GGUFs.
    architecture: str
    # Tells from the config whether a checkpoint is of this kind.
    recognises: Callable[[Checkpoint], bool]
    # Writes the GGUF, given the checkpoint, its target, the output path, the output type and the overrides.
    convert: Callable[[Checkpoint, Source, Path, str, Overrides], None]
    # These two return `inspect`'s report, and check the drafter against the target if there is one.
    describe_checkpoint: Callable[[Checkpoint, TargetFacts | None], Report]
    describe_gguf: Callable[[GgufHeader, TargetFacts | None], Report]
    # Returns all of a GGUF's metadata with the overrides applied.
    rewired_metadata: Callable[[GgufHeader, Overrides], Metadata]
    # Returns the present value of each norm switch that a GGUF has, by the name of its field in `Overrides`.
    norm_switches: Callable[[GgufHeader], dict[str, bool]]
    # Returns llama-server's --spec-type for a GGUF and the architecture of its target (empty if unknown),
    # or None if llama-server would not run that pair correctly.
    spec_type: Callable[[GgufHeader, str], str | None]
    # Logs a warning if a GGUF needs CPU-side operations, which eagle3-gguf has and llama-server lacks.
    warn_of_cpu_operations: Callable[[GgufHeader], None]
