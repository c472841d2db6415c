"""From model arguments to GGUF files: downloaded and converted, into the cache or where `convert` is told."""

import hashlib
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import cast

from eagle3_convert import convert_drafter, convert_target
from eagle3_convert.drafter import find_target
from eagle3_convert.errors import Eagle3Error
from eagle3_convert.gguf_header import read_header
from eagle3_convert.gguf_rows import GgufRows
from eagle3_convert.inputs import describe_size
from eagle3_convert.outputs import CannotReplaceError, atomic_output, scratch_file
from eagle3_convert.overrides import NO_OVERRIDES, Overrides
from eagle3_convert.packing import Pack
from eagle3_convert.rewiring import rewire
from eagle3_convert.sources import (
    Checkpoint,
    Gguf,
    ModelArgument,
    Source,
    locate,
    require_checkpoint,
)
from eagle3_convert.target import is_convertible
from eagle3_convert.target_facts import TargetFacts, check_roles, holds_a_drafter
from eagle3_convert.wiring import Wiring
from eagle3_convert.writer import DEFAULT_OUTPUT_TYPE, OUTPUT_TYPES
from eagle3_gguf.known import Known, known_by_shape, pack_of
from eagle3_gguf.llama.preflight import check_pair

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
NO_DRAFTER = "none"  # as -md, leaves even a known target to the lookup
# The target of a drafter that is given without one, and a whole drafter for it that needs no unpacking.
DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
BUNDLED_DRAFTER = Path(__file__).parent / "data" / "SmolLM2-135M-Instruct-eagle3-Q8_0.gguf"

# Raise one when what is written changes: for all models, for drafters, or for unpacked ones alone.
_CACHE_VERSION, _DRAFTER_CACHE_VERSION, _UNPACKED_CACHE_VERSION = 1, 2, 2

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Models:
    target: Source
    drafter: Source | None

    @classmethod
    def locate(cls, model: ModelArgument | None, draft: ModelArgument | None, *, no_draft: bool) -> "Models":
        """Find both and check their roles, before the slow work on either. With no `draft`, a target
        gets its MTP head or a known drafter, and for that both are made ready here."""
        drafter = None if no_draft or draft is None or draft == NO_DRAFTER else locate(draft, drafter=True)
        target = locate(target_argument(model, draft))
        if model is None:
            _announce(target, "No model was given, so this uses")
        check_roles(target, drafter, "-m", "-md", any_model=True)
        models = cls(target, drafter)
        if no_draft or draft is not None:
            return models
        return models._with_own_head() or models._with_known_drafter()

    def _with_own_head(self) -> "Models | None":
        target = self.target
        if not (isinstance(target, Gguf) and target.header.count("nextn_predict_layers", 0)):
            return None
        from eagle3_gguf.drafters.kinds import drafts_for_itself  # it loads llama.cpp

        if not drafts_for_itself(read_header(target.fetch())):  # which lists the tensors of all its parts
            return None
        logger.info("Drafting with the model's own MTP head. -md %s turns that off.", NO_DRAFTER)
        return replace(self, drafter=target)

    def _with_known_drafter(self) -> "Models":
        for known in known_by_shape(self.target):
            if known.published and not known.is_named_by(self.target):
                continue
            target_file = self.target_file()  # whose failure is the user's to know
            try:
                if (path := _known_drafter(known, target_file)) is not None:
                    return replace(self, drafter=locate(path))
            except Eagle3Error as error:
                logger.warning(
                    "The drafter for %s is not available, so drafts come from the lookup alone. %s",
                    known.name,
                    error,
                )
        return self

    def target_file(self) -> Path:
        target = self.target
        if isinstance(target, Gguf):
            return target.fetch()

        def write(output: Path) -> None:
            # A wrong pairing should show before the long download and conversion, not after.
            if isinstance(self.drafter, Gguf):
                from eagle3_gguf.drafters.kinds import kind_of_file  # it loads llama.cpp

                kind_of_file(self.drafter.header).check(TargetFacts.read(target), self.drafter.header)
            elif is_convertible(target):
                self.drafter_file()
            _write(target, None, output, _quantisation(target))

        return _cached(target, "", write)

    def drafter_file(self) -> Path | None:
        drafter, target = self.drafter, self.target
        if not isinstance(drafter, Checkpoint):
            return drafter.fetch() if drafter else None
        if not holds_a_drafter(drafter):

            def write(output: Path) -> None:
                TargetFacts.read(target).check_same_words(TargetFacts.read(drafter))  # before its download
                _write(drafter, None, output, _quantisation(drafter))

            return _cached(drafter, "", write)
        return _cached(
            drafter,
            f"{_DRAFTER_CACHE_VERSION} {target.fingerprint()}",
            lambda output: _write(drafter, target, output, _quantisation(drafter)),
        )


def target_argument(model: ModelArgument | None, draft: ModelArgument | None) -> ModelArgument:
    """What -m means when it is left out."""
    if model is not None:
        return model
    return DEFAULT_MODEL if draft is None or draft == NO_DRAFTER else DEFAULT_TARGET


def _announce(source: Source, reason: str) -> None:
    if isinstance(source, Checkpoint) and (size := source.bytes_to_download()):
        logger.info("%s %s: a download of %s.", reason, source.argument, describe_size(size))


def _known_drafter(known: Known, target_file: Path) -> Path | None:
    """None if the target turns out to be another model of that shape."""
    target = GgufRows(target_file)
    if known.published:
        drafter = locate(known.published, drafter=True)
        _announce(drafter, f"Unless you give -md {NO_DRAFTER}, {known.name} gets the published drafter")
        path = cast(Path, Models(locate(target_file), drafter).drafter_file())
    elif (pack := Pack(packed := pack_of(known.target))).is_for(target):
        digest = hashlib.sha256(packed.read_bytes()).hexdigest()
        identity = f"{_UNPACKED_CACHE_VERSION} {digest} {locate(target_file).fingerprint()}"
        path = _cached_file(f"{known.name}-eagle3-{_digest(identity)}.gguf", partial(pack.unpack, target))
    else:
        return None
    check_pair(target.header, read_header(path))
    return path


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
        if found.header.architecture == "eagle3":
            Wiring.read(read_header(path)).warn_of_host_steps()
        return Converted(path, paired)
    checkpoint = require_checkpoint(found)
    paired = find_target(checkpoint, target) if target is not None or holds_a_drafter(checkpoint) else None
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
    try:
        digest = _digest(f"{checkpoint.fingerprint()}\n{depends_on}")
    except OSError as error:
        raise Eagle3Error(f"Cannot read {checkpoint.argument}: {error}. Check its permissions.") from error
    return _cached_file(default_file_name(checkpoint, f"{digest}-{_quantisation(checkpoint)}"), write)


def _digest(identity: str) -> str:
    return hashlib.sha256(os.fsencode(f"{_CACHE_VERSION}\n{identity}")).hexdigest()[:12]


def _cached_file(name: str, write: Callable[[Path], None]) -> Path:
    path = cache_folder() / name
    try:
        if path.exists():
            return path
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Eagle3Error(
            f"Cannot cache {name} in {path.parent}: {error}. "
            "Set EAGLE3_GGUF_CACHE to a folder that you can write to."
        ) from error
    try:
        write(path)
    except CannotReplaceError:
        if not path.is_file():  # if it is, another process has made the same file and is running it
            raise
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
