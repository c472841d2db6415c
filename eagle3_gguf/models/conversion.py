"""Does the work of the `convert` command."""

import os
from dataclasses import dataclass
from pathlib import Path

from eagle3_convert.drafter import find_target
from eagle3_convert.drafters.overrides import NO_OVERRIDES, Overrides
from eagle3_convert.errors import Eagle3Error
from eagle3_convert.formats import DRAFTER_FORMATS
from eagle3_convert.readers.gguf_header import read_header
from eagle3_convert.readers.sources import Gguf, ModelArgument, Source, locate, require_checkpoint
from eagle3_convert.rewiring import rewire
from eagle3_convert.roles import holds_a_drafter
from eagle3_gguf.models.writing import default_file_name, quantisation_of, write_converted


@dataclass(frozen=True)
class Converted:
    """The result of `convert`."""

    output: Path
    target: Source | None  # the target that a drafter was converted for, if known


def convert(
    source: ModelArgument,
    target: ModelArgument | None,
    output: ModelArgument | None,
    outtype: str | None,
    overrides: Overrides = NO_OVERRIDES,
) -> Converted:
    """Converts a drafter or a target, or copies a drafter's GGUF with the overrides applied.

    `output` may be a folder, and defaults to the working directory.
    """
    found = locate(source, drafter=target is not None or bool(overrides))
    if overrides and not holds_a_drafter(found):
        raise Eagle3Error(
            f"{overrides.flags()[0]} is for drafters, and {found.argument} is not one. Drop it."
        )
    if overrides and isinstance(found, Gguf):
        if outtype:
            raise Eagle3Error(f"{found.argument} is a GGUF, which keeps its type. Drop --outtype.")
        paired = None if target is None else locate(target)
        path = _output_path(output, f"{Path(found.file).stem[:60]}-fixed.gguf", found, paired)
        rewire(found.fetch(), path, overrides)
        rewired = read_header(path)
        DRAFTER_FORMATS[rewired.architecture].warn_of_cpu_operations(rewired)
        return Converted(path, paired)
    checkpoint = require_checkpoint(found)
    paired = find_target(checkpoint, target) if target is not None or holds_a_drafter(checkpoint) else None
    if outtype and checkpoint.quantisation not in (None, outtype.upper()):
        raise Eagle3Error(f"{checkpoint.argument} and --outtype {outtype} ask for different types. Drop one.")
    quantisation = outtype.upper() if outtype else quantisation_of(checkpoint)
    path = _output_path(output, default_file_name(checkpoint, quantisation), checkpoint, paired)
    write_converted(checkpoint, paired, path, quantisation, overrides)
    return Converted(path, paired)


def _output_path(given: ModelArgument | None, default_name: str, *inputs: Source | None) -> Path:
    """Returns the file to write, and refuses to overwrite one of the inputs."""
    is_folder = not given or os.path.isdir(given) or os.fspath(given).endswith(("/", os.sep))
    output = Path(given or ".", default_name if is_folder else "")
    files = [path for source in inputs if source for path in source.local_files()]
    if os.path.isfile(output) and any(output.samefile(path) for path in files):
        raise Eagle3Error(f"{output} is one of the inputs and would be lost. Choose another name with -o.")
    return output
