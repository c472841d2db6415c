"""Finds the target and the drafter that the model arguments name, and their GGUF files."""

from dataclasses import dataclass
from pathlib import Path

from eagle3_convert.readers.sources import Checkpoint, Gguf, ModelArgument, Source, locate
from eagle3_convert.roles import check_roles, holds_a_drafter
from eagle3_convert.targets.conversion import is_convertible
from eagle3_convert.targets.facts import TargetFacts
from eagle3_gguf.drafters.registry import kind_of_file
from eagle3_gguf.loading.default_drafter import (
    DefaultDrafter,
    DrafterRoom,
    announce_download,
    find_default_drafter,
)
from eagle3_gguf.models.cache import cached_drafter, cached_model, is_converted, sweep_cache
from eagle3_gguf.models.defaults import NO_DRAFTER, target_argument
from eagle3_gguf.models.offline import locate_or_earlier_conversion


@dataclass(frozen=True)
class ModelSources:
    """A target and its drafter, each a GGUF or a checkpoint that may not be downloaded yet."""

    target: Source
    drafter: Source | None
    default: DefaultDrafter | None = None  # This is set if the user did not name the drafter.

    @classmethod
    def locate(
        cls, model: ModelArgument | None, draft: ModelArgument | None, *, no_draft: bool,
        keep_bundled: bool = False, room: DrafterRoom | None = None,
    ) -> "ModelSources":  # fmt: skip
        """Finds both and checks their roles, before the slow work on either.

        With no `draft`, the target gets the one from `find_default_drafter`. That needs the target's GGUF, so
        in that case the downloads and conversions happen here.
        """
        sweep_cache()
        drafter = None
        if not no_draft and draft is not None and draft != NO_DRAFTER:
            drafter = locate_or_earlier_conversion(draft, drafter=True)
        target = locate_or_earlier_conversion(target_argument(model, draft))
        if model is None and not (isinstance(target, Checkpoint) and is_converted(target)):
            announce_download("No model was given, so this uses", target)
        check_roles(target, drafter, "-m", "-md", any_model=True)
        sources = cls(target, drafter)
        if no_draft or draft is not None:
            return sources
        default = find_default_drafter(target, sources.target_file(), keep_bundled=keep_bundled, room=room)
        return cls(target, locate(default.path), default) if default else sources

    def fetched(self) -> "ModelSources":
        """Returns the same models as local GGUFs, whose headers have not been read. They need no network."""
        target, drafter = Gguf(self.target.argument, str(self.target_file())), self.drafter
        return ModelSources(
            target, drafter and Gguf(drafter.argument, str(self.drafter_file())), self.default
        )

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
        return cached_model(drafter, lambda: None)
