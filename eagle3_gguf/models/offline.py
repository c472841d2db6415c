"""Stands in an earlier conversion for a checkpoint that Hugging Face cannot give."""

import logging
import os
from pathlib import Path

from eagle3_convert.errors import HubError
from eagle3_convert.readers.hub_names import HubName, parse_hub_name
from eagle3_convert.readers.sources import Checkpoint, Gguf, ModelArgument, Source, locate
from eagle3_convert.writers.writer import DEFAULT_OUTPUT_TYPE
from eagle3_gguf.models.cache import is_converted, is_damaged
from eagle3_gguf.models.origins import MODEL, cached_ggufs

logger = logging.getLogger(__name__)


def locate_or_earlier_conversion(argument: ModelArgument | Source, *, drafter: bool = False) -> Source:
    """Does what `locate` does. If the hub does not answer, a full model's conversion of any commit serves."""
    if isinstance(argument, Source):
        return argument
    try:
        source = locate(argument, drafter=drafter)
    except HubError:
        if earlier := _earlier_conversion(os.fspath(argument)):
            return earlier
        raise
    if not isinstance(source, Checkpoint) or isinstance(source.place, Path) or not source.place.failure:
        return source
    return source if is_converted(source) else _earlier_conversion(source.argument) or source


def _earlier_conversion(argument: str) -> Gguf | None:
    from eagle3_convert.readers.snapshots import is_of_revision  # It imports the hub's client.

    if (wanted := parse_hub_name(argument)) is None:
        return None
    found = [
        (path, name)
        for path, origin in cached_ggufs().items()
        if origin.kind == MODEL
        and (name := origin.hub_name)
        and _without_revision(name) == _without_revision(wanted)
        and is_of_revision(origin.commit, wanted.id, wanted.revision)
        and not is_damaged(path)
    ]
    if not found:
        return None
    path, _ = min(found, key=lambda each: each[1].revision != wanted.revision)
    logger.info("The hub did not give %s, so using its earlier conversion %s", wanted, path)
    return Gguf(str(path), str(path))


def _without_revision(name: HubName) -> HubName:
    return HubName(name.id.lower(), name.path, None, name.tag or DEFAULT_OUTPUT_TYPE.upper())
