"""Chooses and fetches the drafter of a target that was given none."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.files.inputs import describe_size
from eagle3_convert.readers.gguf_header import GgufHeader, read_header
from eagle3_convert.readers.sources import Checkpoint, Gguf, Source, locate
from eagle3_gguf.drafters.registry import drafts_for_itself, kind_of_file
from eagle3_gguf.models.cache import cached_bundled_drafter, cached_drafter, cached_general_drafter
from eagle3_gguf.models.defaults import NO_DRAFTER
from eagle3_gguf.models.general import general_drafters_for
from eagle3_gguf.models.known import KnownTarget, known_by_shape
from eagle3_gguf.models.pass_size import bytes_read
from eagle3_gguf.models.trained import trained_drafter

_UNLESS_DECLINED = f"Unless you give -md {NO_DRAFTER}"

logger = logging.getLogger(__name__)


class DefaultDrafter(NamedTuple):
    """A drafter that the user did not name."""

    path: Path
    description: str  # the words that name it in a message
    is_general: bool = False  # whether it is a small model that was not made for this target


class _Option(NamedTuple):
    """A drafter that may suit the target, and that has not been fetched yet."""

    fetch: Callable[[], Path | None]  # This returns None if the drafter turns out not to suit it.
    subject: str  # the words that start a warning about it
    description: str
    is_general: bool = False


def find_default_drafter(target: Source, target_file: Path, *, keep_bundled: bool) -> DefaultDrafter | None:
    """Returns the first drafter that suits the target and can be fetched.

    The order is: one that the user trained, the target's MTP head, its bundled or published drafter, and a
    general small model. A general one that measured faster than the bundled one comes before it, unless
    `keep_bundled` is set.
    """
    # The header on the hub lists only the first part's tensors.
    header = target.header if isinstance(target, Gguf) and not target.repository else read_header(target_file)
    options = []
    if trained := trained_drafter(target_file):
        options.append(_Option(lambda: trained, "Your drafter", f"the drafter that you trained ({trained})"))
    if drafts_for_itself(header):
        options.append(_Option(lambda: target_file, "The MTP head", "the model's own MTP head"))
    options += _options_for(target, target_file, header, keep_bundled)
    for option in options:
        try:
            if path := option.fetch():
                if path != target_file:
                    kind_of_file(drafter := read_header(path)).check_headers(header, drafter)
                return DefaultDrafter(path, option.description, option.is_general)
        except Eagle3Error as error:
            instead = "the lookup alone" if option is options[-1] else "the next best drafter"
            logger.warning("%s is not available, so drafts come from %s. %s", option.subject, instead, error)
    return None


def _options_for(target: Source, target_file: Path, header: GgufHeader, keep_bundled: bool) -> list[_Option]:
    known = [each for each in known_by_shape(target) if not each.published or each.is_named_by(target)]
    options = [
        _Option(
            partial(_fetch_known, each, target_file),
            f"The drafter for {each.name}",
            f"the published drafter {each.published}" if each.published else "the bundled drafter",
        )
        for each in known
    ]
    announce = partial(announce_download, f"{_UNLESS_DECLINED}, drafts come from the small model")
    general = [
        _Option(
            partial(cached_general_drafter, each, announce), each.name, f"the small model {each.name}", True
        )
        for each in general_drafters_for(bytes_read(header, 1))
    ]
    is_faster = not keep_bundled and any(each.general_is_faster for each in known)
    return general + options if is_faster else options + general


def _fetch_known(known: KnownTarget, target_file: Path) -> Path | None:
    """Returns a known target's drafter, or None if the target turns out to be another model of its shape."""
    if not known.published:
        return cached_bundled_drafter(known, target_file)
    drafter = locate(known.published, drafter=True)
    announce_download(f"{_UNLESS_DECLINED}, {known.name} gets the published drafter", drafter)
    return drafter.fetch() if isinstance(drafter, Gguf) else cached_drafter(drafter, locate(target_file))


def announce_download(reason: str, source: Source) -> None:
    """Logs the size of a download that the user did not ask for, if anything is left to download."""
    if isinstance(source, Checkpoint) and (size := source.bytes_to_download()):
        logger.info("%s %s: a download of %s.", reason, source.argument, describe_size(size))
