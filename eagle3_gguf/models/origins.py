"""Records what each GGUF in our cache was made from, which its name does not say."""

import os
import re
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from eagle3_convert.files.inputs import paths_matching
from eagle3_convert.files.records import Records, cache_folder, stamp
from eagle3_convert.readers.hub_names import HubName, parse_hub_name
from eagle3_convert.readers.sources import Checkpoint
from eagle3_gguf.models.writing import quantisation_of

MODEL, DRAFTER = "model", "drafter"

# The cache folder may hold the user's own files too. Ours have a digest in their names.
_OUR_NAME = re.compile(r".*-(?P<digest>[0-9a-f]{12})(-[A-Z0-9_]+)?\.gguf")
_RECORDS = Records("conversions", "kind", "source", "commit", "target", "stamp")


@dataclass(frozen=True)
class Origin:
    """Where a cached GGUF came from. All is empty for a file that has not been used since release 0.1.0."""

    kind: str
    source: str = ""  # the model argument that gives it, with its tag
    commit: str = ""
    target: str = ""  # for a drafter, the real path of the GGUF that it was made for

    @classmethod
    def of(cls, checkpoint: Checkpoint, kind: str, target_file: Path | None = None) -> "Origin":
        place, tag = checkpoint.place, quantisation_of(checkpoint)
        target = os.path.realpath(target_file) if target_file else ""
        if isinstance(place, Path):
            return cls(kind, f"{os.path.realpath(place)}:{tag}", "", target)
        name = HubName(place.id, checkpoint.subfolder.rstrip("/"), place.revision, tag)
        return cls(kind, str(name), place.commit, target)

    @property
    def hub_name(self) -> HubName | None:
        return parse_hub_name(self.source)


def is_as_recorded(path: Path) -> bool:
    """Tells whether a cached GGUF is unchanged since it was written, or last found whole."""
    try:
        return _RECORDS.get(path.name)["stamp"] == stamp(path.stat())
    except OSError:
        return False


def record_origin(path: Path, origin: Origin) -> None:
    if not is_as_recorded(path):
        with suppress(OSError):
            _RECORDS.save(path.name, **asdict(origin), stamp=stamp(path.stat()))


def forget_origin(path: Path) -> None:
    _RECORDS.drop(path.name)


def cached_ggufs() -> dict[Path, Origin]:
    """Returns the GGUFs that we wrote to the cache folder, the latest first."""
    paths = [path for path in paths_matching(cache_folder(), "*.gguf") if _OUR_NAME.fullmatch(path.name)]
    found = {}
    for path in sorted(filter(os.path.isfile, paths), key=os.path.getmtime, reverse=True):
        record = _RECORDS.get(path.name)
        if record["kind"] or not _may_end_in_a_date(path):
            found[path] = Origin(record["kind"], record["source"], record["commit"], record["target"])
    return found


def _may_end_in_a_date(path: Path) -> bool:
    """Tells whether a name's digest is all digits, as a date and time in one of the user's names would be."""
    return (name := _OUR_NAME.fullmatch(path.name)) is not None and name["digest"].isdigit()
