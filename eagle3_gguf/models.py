"""From model arguments to GGUF files: downloading, converting and caching as needed."""

import hashlib
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from eagle3_convert import convert_drafter, convert_target
from eagle3_convert.drafter import find_target
from eagle3_convert.errors import Eagle3Error
from eagle3_convert.gguf_header import read_header
from eagle3_convert.outputs import atomic_output, scratch_file
from eagle3_convert.overrides import NO_OVERRIDES, Overrides
from eagle3_convert.rewiring import rewire
from eagle3_convert.sources import (
    Checkpoint,
    Gguf,
    ModelArgument,
    Source,
    locate,
    require_checkpoint,
)
from eagle3_convert.target_facts import TargetFacts, check_roles, names_a_drafter
from eagle3_convert.wiring import Wiring
from eagle3_convert.writer import DEFAULT_OUTPUT_TYPE, OUTPUT_TYPES
from eagle3_gguf.llama.preflight import check_target

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
BUNDLED_DRAFTER = Path(__file__).parent / "data" / "SmolLM2-135M-Instruct-eagle3-Q8_0.gguf"

# Raise one when the converter's output changes: for all models, or for drafters alone.
_CACHE_VERSION, _DRAFTER_CACHE_VERSION = 1, 2

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Models:
    target: Source
    drafter: Source | None

    @classmethod
    def locate(cls, model: ModelArgument | None, draft: ModelArgument | None, *, no_draft: bool) -> "Models":
        """Find both and check their roles, before the slow work on either."""
        drafter = None if no_draft or draft is None else locate(draft, drafter=True)
        target = locate(DEFAULT_TARGET if model is None else model)
        if drafter is None and not no_draft and target.argument.partition(":")[0] == DEFAULT_TARGET:
            drafter = locate(BUNDLED_DRAFTER)
        check_roles(target, drafter, "-m", "-md")
        if isinstance(drafter, Gguf) and drafter.header.architecture != "eagle3":
            raise Eagle3Error(
                f"{drafter.argument} is a {drafter.header.architecture} drafter. Give an EAGLE-3 one as -md."
            )
        return cls(target, drafter)

    def target_file(self) -> Path:
        target = self.target
        if isinstance(target, Gguf):
            return target.fetch()

        def write(output: Path) -> None:
            # A wrong pairing should show before the long download and conversion, not after.
            if isinstance(self.drafter, Gguf):
                check_target(TargetFacts.read(target), self.drafter.header)
            else:
                self.drafter_file()
            _write(target, None, output, _quantisation(target))

        return _cached(target, "", write)

    def drafter_file(self) -> Path | None:
        drafter, target = self.drafter, self.target
        if not isinstance(drafter, Checkpoint):
            return drafter.fetch() if drafter else None
        return _cached(
            drafter,
            f"{_DRAFTER_CACHE_VERSION} {target.fingerprint()}",
            lambda output: _write(drafter, target, output, _quantisation(drafter)),
        )


@dataclass(frozen=True)
class Converted:
    output: Path
    target: Source | None  # what a drafter was converted for


def convert(
    source: ModelArgument,
    target: ModelArgument | None,
    output: ModelArgument | None,
    outtype: str | None,
    overrides: Overrides = NO_OVERRIDES,
) -> Converted:
    """Convert a drafter or a target. `output` may be a folder, and defaults to the working directory."""
    found = locate(source, drafter=target is not None or bool(overrides))
    if overrides and not names_a_drafter(found):
        raise Eagle3Error(
            f"{overrides.flags()[0]} is for drafters, and {found.argument} is not one. Drop it."
        )
    if overrides and isinstance(found, Gguf):
        if outtype:
            raise Eagle3Error(f"{found.argument} is a GGUF, which keeps its type. Drop --outtype.")
        paired = None if target is None else locate(target)
        path = _output_path(output, f"{Path(found.file).stem[:60]}-fixed.gguf", found, paired)
        rewire(found.fetch(), path, overrides)
        Wiring.read(read_header(path)).warn_of_host_steps()
        return Converted(path, paired)
    checkpoint = require_checkpoint(found)
    paired = find_target(checkpoint, target) if target is not None or names_a_drafter(checkpoint) else None
    if outtype and checkpoint.quantisation not in (None, outtype.upper()):
        raise Eagle3Error(f"{checkpoint.argument} and --outtype {outtype} ask for different types. Drop one.")
    quantisation = outtype.upper() if outtype else _quantisation(checkpoint)
    path = _output_path(output, default_file_name(checkpoint, quantisation), checkpoint, paired)
    _write(checkpoint, paired, path, quantisation, overrides)
    return Converted(path, paired)


def _output_path(given: ModelArgument | None, default_name: str, *inputs: Source | None) -> Path:
    is_folder = not given or os.path.isdir(given) or os.fspath(given).endswith(("/", os.sep))
    output = Path(given or ".", default_name if is_folder else "")
    files = [path for source in inputs if source for path in source.local_files()]
    if os.path.isfile(output) and any(output.samefile(path) for path in files):
        raise Eagle3Error(f"{output} is one of the inputs and would be lost. Choose another name with -o.")
    return output


def cache_folder() -> Path:
    if chosen := os.environ.get("EAGLE3_GGUF_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "eagle3-gguf")


def _quantisation(checkpoint: Checkpoint) -> str:
    return checkpoint.quantisation or DEFAULT_OUTPUT_TYPE.upper()


def default_file_name(checkpoint: Checkpoint, detail: str | None = None) -> str:
    return f"{checkpoint.name[:60]}-{detail or _quantisation(checkpoint)}.gguf"


def _cached(checkpoint: Checkpoint, depends_on: str, write: Callable[[Path], None]) -> Path:
    folder = cache_folder()
    try:
        identity = f"{_CACHE_VERSION}\n{checkpoint.fingerprint()}\n{depends_on}"
        digest = hashlib.sha256(os.fsencode(identity)).hexdigest()[:12]
        path = folder / default_file_name(checkpoint, f"{digest}-{_quantisation(checkpoint)}")
        if path.exists():
            return path
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Eagle3Error(
            f"Cannot cache a conversion of {checkpoint.argument} in {folder}: {error}. "
            "Set EAGLE3_GGUF_CACHE to a folder that you can write to."
        ) from error
    write(path)
    return path


def _write(
    checkpoint: Checkpoint,
    target: Source | None,
    output: Path,
    quantisation: str,
    overrides: Overrides = NO_OVERRIDES,
) -> None:
    if target is not None:
        convert_drafter(checkpoint, target, output, quantisation, overrides)
    elif quantisation.lower() in OUTPUT_TYPES:
        convert_target(checkpoint, output, quantisation)
    else:
        _convert_and_quantise(checkpoint, output, quantisation)


def _convert_and_quantise(checkpoint: Checkpoint, output: Path, quantisation: str) -> None:
    from eagle3_gguf.llama.quantize import QUANTISATIONS, quantize  # only this route needs llama.cpp

    if quantisation not in QUANTISATIONS:
        known = ", ".join(dict.fromkeys([*(name.upper() for name in OUTPUT_TYPES), *QUANTISATIONS]))
        raise Eagle3Error(f"Cannot convert to {quantisation}. Choose one of: {known}.")
    with atomic_output(output) as partial, scratch_file(partial) as halves:
        convert_target(checkpoint, halves, "f16")
        logger.info("Quantising %s to %s", checkpoint.name, quantisation)
        quantize(halves, partial, quantisation)
