"""Finds the target and the drafter that the model arguments name, and their GGUF files."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.files.inputs import describe_size
from eagle3_convert.readers.gguf_header import read_header
from eagle3_convert.readers.sources import Checkpoint, Gguf, ModelArgument, Source, locate
from eagle3_convert.roles import check_roles, holds_a_drafter
from eagle3_convert.targets.conversion import is_convertible
from eagle3_convert.targets.facts import TargetFacts
from eagle3_gguf.drafters.registry import drafts_for_itself, kind_of_file
from eagle3_gguf.models.cache import cached_bundled_drafter, cached_drafter, cached_model
from eagle3_gguf.models.defaults import NO_DRAFTER, target_argument
from eagle3_gguf.models.known import KnownTarget, known_by_shape

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelSources:
    """A target and its drafter, each a GGUF or a checkpoint that may not be downloaded yet."""

    target: Source
    drafter: Source | None

    @classmethod
    def locate(
        cls, model: ModelArgument | None, draft: ModelArgument | None, *, no_draft: bool
    ) -> "ModelSources":
        """Finds both and checks their roles, before the slow work on either.

        With no `draft`, the target gets its MTP head or a known drafter. That needs the target's GGUF, so
        in that case the downloads and conversions happen here.
        """
        drafter = None if no_draft or draft is None or draft == NO_DRAFTER else locate(draft, drafter=True)
        target = locate(target_argument(model, draft))
        if model is None:
            _announce_download(target, "No model was given, so this uses")
        check_roles(target, drafter, "-m", "-md", any_model=True)
        sources = cls(target, drafter)
        if no_draft or draft is not None:
            return sources
        return sources._with_own_head() or sources._with_known_drafter()

    def _with_own_head(self) -> "ModelSources | None":
        target = self.target
        if not (isinstance(target, Gguf) and target.header.count("nextn_predict_layers", 0)):
            return None
        # Only the downloaded files list the tensors of every part of a split model.
        if not drafts_for_itself(read_header(target.fetch())):
            return None
        logger.info("Drafting with the model's own MTP head. -md %s turns that off.", NO_DRAFTER)
        return replace(self, drafter=target)

    def _with_known_drafter(self) -> "ModelSources":
        for known in known_by_shape(self.target):
            if known.published and not known.is_named_by(self.target):
                continue
            target_file = self.target_file()  # A failure here is the target's, so it is not caught.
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
        """Returns the target's GGUF, after downloading or converting it if need be."""
        target = self.target
        if isinstance(target, Gguf):
            return target.fetch()

        def check_pairing() -> None:
            if isinstance(self.drafter, Gguf):
                kind_of_file(self.drafter.header).check(TargetFacts.read(target), self.drafter.header)
            elif is_convertible(target):
                self.drafter_file()

        return cached_model(target, check_pairing)

    def drafter_file(self) -> Path | None:
        """Returns the drafter's GGUF, after downloading or converting it if need be."""
        drafter, target = self.drafter, self.target
        if not isinstance(drafter, Checkpoint):
            return drafter.fetch() if drafter else None
        if holds_a_drafter(drafter):
            return cached_drafter(drafter, target)
        return cached_model(
            drafter, lambda: TargetFacts.read(target).check_same_words(TargetFacts.read(drafter))
        )


def _announce_download(source: Source, reason: str) -> None:
    if isinstance(source, Checkpoint) and (size := source.bytes_to_download()):
        logger.info("%s %s: a download of %s.", reason, source.argument, describe_size(size))


def _known_drafter(known: KnownTarget, target_file: Path) -> Path | None:
    """Returns a known target's drafter, or None if the target turns out to be another model of its shape."""
    if known.published:
        drafter = locate(known.published, drafter=True)
        _announce_download(
            drafter, f"Unless you give -md {NO_DRAFTER}, {known.name} gets the published drafter"
        )
        path = ModelSources(locate(target_file), drafter).drafter_file()
    else:
        path = cached_bundled_drafter(known, target_file)
    if path is not None:
        header = read_header(path)
        kind_of_file(header).check_headers(read_header(target_file), header)
    return path
