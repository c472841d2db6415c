"""Follows --spec-type: finds the drafter that it asks for, and says so if something else drafts."""

import logging
from collections.abc import Mapping

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.readers.sources import Gguf, ModelArgument, locate
from eagle3_convert.roles import names_a_drafter
from eagle3_gguf.drafters.spec_types import SpecType
from eagle3_gguf.models.defaults import NO_DRAFTER

# Released commands give this type with any drafter, so a mismatch is only a warning.
LENIENT_TYPE = "draft-eagle3"

logger = logging.getLogger(__name__)


def requested_sidecar(
    types: Mapping[str, SpecType], model: ModelArgument | None, draft: ModelArgument | None
) -> Gguf | None:
    """Returns the drafter of one of the types from the repository of `draft` or, with none, of `model`."""
    marks, argument = [each.mark for each in types.values() if each.mark], draft or model
    if not marks or argument is None or draft == NO_DRAFTER:
        return None
    if not isinstance(source := locate(argument, drafter=draft is not None), Gguf):
        return None
    return next((found for found in source.sidecars(marks) if names_a_drafter(found)), None)


def check_drafter_type(types: Mapping[str, SpecType], draft_type: str | None) -> None:
    """Refuses, or warns of, each type that asks for another drafter than the one of `draft_type`."""
    found = f"the drafter is {draft_type}" if draft_type else "there is no drafter"
    for name, wanted in types.items():
        if not wanted.runs or draft_type in wanted.runs:
            continue
        other_way = f", or a repository that has a file named {wanted.mark}*.gguf" if wanted.mark else ""
        remedy = f"Leave it out, or give such a drafter with -md{other_way}."
        if name != LENIENT_TYPE:
            raise Eagle3Error(f"--spec-type {name} is not supported with these models: {found}. {remedy}")
        logger.warning("--spec-type %s has no effect, because %s. %s", name, found, remedy)


def check_lookup_types(types: Mapping[str, SpecType], *, has_lookup: bool) -> None:
    """Warns of the n-gram types if the lookup, which stands in for them, is off."""
    if not has_lookup and (names := [name for name, each in types.items() if each.is_lookup]):
        logger.warning(
            "--spec-type %s has no effect, because the lookup is off. Leave out --chain and --no-lookup.",
            ",".join(names),
        )
