"""Chooses and fetches the drafter of a target that was given none."""

import logging
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.files.inputs import describe_size
from eagle3_convert.readers.gguf_header import GgufHeader, read_header
from eagle3_convert.readers.sources import Gguf, Source, locate
from eagle3_convert.roles import names_a_drafter
from eagle3_convert.targets.facts import TargetFacts
from eagle3_gguf.drafters.registry import drafts_for_itself, kind_of_file
from eagle3_gguf.models.cache import cached_bundled_drafter, cached_drafter, cached_general_drafter
from eagle3_gguf.models.defaults import NO_DRAFTER
from eagle3_gguf.models.general import GeneralDrafter, general_drafters_for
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
    is_optional: bool = False  # whether it is left out if its memory would crowd the target


class DrafterRoom(NamedTuple):
    """Says what the loader can run, so that a default drafter which it cannot is passed over."""

    memory: float = math.inf  # the bytes that the weights of both models must fit in
    try_loading: Callable[[Path], None] = lambda _: None  # This raises an error if a file will not load.


class _Option(NamedTuple):
    """A drafter that may suit the target, and that has not been fetched yet."""

    fetch: Callable[[], Path | None]  # This returns None if the drafter turns out not to suit it.
    subject: str  # the words that start a warning about it
    description: str
    is_general: bool = False
    is_optional: bool = False


def find_default_drafter(
    target: Source, target_file: Path, *, keep_bundled: bool, room: DrafterRoom | None = None
) -> DefaultDrafter | None:
    """Returns the first drafter that suits the target and can be fetched.

    The order is: one that the user trained, the target's MTP head, a drafter in the target's own repository,
    its bundled or published drafter, and a general small model. A general one that measured faster than the
    bundled one comes before it, unless `keep_bundled` is set.
    """
    # The header on the hub lists only the first part's tensors.
    header = target.header if isinstance(target, Gguf) and not target.repository else read_header(target_file)
    options, room = [], room or DrafterRoom()
    if trained := trained_drafter(target_file):
        options.append(_Option(lambda: trained, "Your drafter", f"the drafter that you trained ({trained})"))
    if drafts_for_itself(header):
        options.append(_Option(lambda: target_file, "The MTP head", "the model's own MTP head"))
    options += [
        _Option(partial(_fetch_sidecar, each, header, room), each.argument, each.argument, is_optional=True)
        for each in (target.sidecars() if isinstance(target, Gguf) else ())
    ]
    options += _options_for(target, target_file, header, keep_bundled, room)
    for option in options:
        try:
            if path := option.fetch():
                if path != target_file:
                    kind_of_file(drafter := read_header(path)).check_headers(header, drafter)
                return DefaultDrafter(path, option.description, option.is_general, option.is_optional)
        except Eagle3Error as error:
            instead = "the lookup alone" if option is options[-1] else "the next best drafter"
            logger.warning("%s is not available, so drafts come from %s. %s", option.subject, instead, error)
    return None


def _options_for(
    target: Source, target_file: Path, header: GgufHeader, keep_bundled: bool, room: DrafterRoom
) -> list[_Option]:
    known = [each for each in known_by_shape(target) if not each.published or each.is_named_by(target)]
    options = [
        _Option(
            partial(_fetch_known, each, target_file),
            f"The drafter for {each.name}",
            f"the published drafter {each.published}" if each.published else "the bundled drafter",
        )
        for each in known
    ]
    general = [
        _Option(
            partial(_fetch_general, each, header, room),
            each.name,
            f"the small model {each.name}",
            is_general=True,
            is_optional=True,
        )
        for each in general_drafters_for(bytes_read(header, 1))
    ]
    is_faster = not keep_bundled and any(each.general_is_faster for each in known)
    return general + options if is_faster else options + general


def _weight_bytes(header: GgufHeader) -> int:
    return sum(tensor.end - tensor.offset for tensor in header.tensors.values())


def _require_room(size: float, target: GgufHeader, room: DrafterRoom) -> None:
    """Refuses a drafter that is sure not to fit, which saves its download."""
    if (needed := size + _weight_bytes(target)) > room.memory:
        raise Eagle3Error(
            f"The memory has no room for it: the two models' weights take {describe_size(needed)}, and "
            f"{describe_size(room.memory)} is free."
        )


def _fetch_general(general: GeneralDrafter, target: GgufHeader, room: DrafterRoom) -> Path:
    _require_room(general.size, target, room)
    reason = f"{_UNLESS_DECLINED}, drafts come from the small model"
    return cached_general_drafter(general, partial(announce_download, reason))


def _fetch_sidecar(sidecar: Gguf, target: GgufHeader, room: DrafterRoom) -> Path | None:
    """Returns a drafter from the target's repository, or None if the file is a full model with such a name.

    Its header is checked before its weights are downloaded.
    """
    if not names_a_drafter(sidecar):
        return None
    kind_of_file(sidecar.header).check(TargetFacts.from_header(target), sidecar.header)
    _require_room(_weight_bytes(sidecar.header), target, room)
    announce_download(f"{_UNLESS_DECLINED}, drafts come from", sidecar)
    room.try_loading(path := sidecar.fetch())
    return path


def _fetch_known(known: KnownTarget, target_file: Path) -> Path | None:
    """Returns a known target's drafter, or None if the target turns out to be another model of its shape."""
    if not known.published:
        return cached_bundled_drafter(known, target_file)
    drafter = locate(known.published, drafter=True)
    announce = partial(announce_download, f"{_UNLESS_DECLINED}, {known.name} gets the published drafter")
    if not isinstance(drafter, Gguf):
        return cached_drafter(drafter, locate(target_file), announce)
    announce(drafter)
    return drafter.fetch()


def announce_download(reason: str, source: Source) -> None:
    """Logs the size of a download that the user did not ask for, if anything is left to download."""
    if size := source.bytes_to_download():
        logger.info("%s %s: a download of %s.", reason, source.argument, describe_size(size))
