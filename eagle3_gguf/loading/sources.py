"""Finds the target and the drafter that the model arguments name, and their GGUF files."""

import hashlib
import logging
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import cast

from eagle3_convert.eagle3.packing import Pack
from eagle3_convert.errors import Eagle3Error
from eagle3_convert.files.inputs import describe_size
from eagle3_convert.readers.gguf_header import read_header
from eagle3_convert.readers.gguf_rows import GgufRows
from eagle3_convert.readers.sources import Checkpoint, Gguf, ModelArgument, Source, locate
from eagle3_convert.targets.conversion import is_convertible
from eagle3_convert.targets.facts import TargetFacts, check_roles, holds_a_drafter
from eagle3_gguf.drafters.eagle3.checks import check_eagle3_pair
from eagle3_gguf.models.cache import (
    _DRAFTER_CACHE_VERSION,
    _UNPACKED_CACHE_VERSION,
    _cached,
    _cached_file,
    _digest,
    _quantisation,
    _write,
)
from eagle3_gguf.models.defaults import NO_DRAFTER, target_argument
from eagle3_gguf.models.known import KnownTarget, known_by_shape, pack_of

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelSources:
    target: Source
    drafter: Source | None

    @classmethod
    def locate(
        cls, model: ModelArgument | None, draft: ModelArgument | None, *, no_draft: bool
    ) -> "ModelSources":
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

    def _with_own_head(self) -> "ModelSources | None":
        target = self.target
        if not (isinstance(target, Gguf) and target.header.count("nextn_predict_layers", 0)):
            return None
        from eagle3_gguf.drafters.registry import drafts_for_itself  # it loads llama.cpp

        if not drafts_for_itself(read_header(target.fetch())):  # which lists the tensors of all its parts
            return None
        logger.info("Drafting with the model's own MTP head. -md %s turns that off.", NO_DRAFTER)
        return replace(self, drafter=target)

    def _with_known_drafter(self) -> "ModelSources":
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
                from eagle3_gguf.drafters.registry import kind_of_file  # it loads llama.cpp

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


def _announce(source: Source, reason: str) -> None:
    if isinstance(source, Checkpoint) and (size := source.bytes_to_download()):
        logger.info("%s %s: a download of %s.", reason, source.argument, describe_size(size))


def _known_drafter(known: KnownTarget, target_file: Path) -> Path | None:
    """None if the target turns out to be another model of that shape."""
    target = GgufRows(target_file)
    if known.published:
        drafter = locate(known.published, drafter=True)
        _announce(drafter, f"Unless you give -md {NO_DRAFTER}, {known.name} gets the published drafter")
        path = cast(Path, ModelSources(locate(target_file), drafter).drafter_file())
    elif (pack := Pack(packed := pack_of(known.target))).is_for(target):
        digest = hashlib.sha256(packed.read_bytes()).hexdigest()
        identity = f"{_UNPACKED_CACHE_VERSION} {digest} {locate(target_file).fingerprint()}"
        path = _cached_file(f"{known.name}-eagle3-{_digest(identity)}.gguf", partial(pack.unpack, target))
    else:
        return None
    check_eagle3_pair(target.header, read_header(path))
    return path
