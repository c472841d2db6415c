"""Cuts an archive into parts that can travel one at a time, and unpacks it once all have arrived."""

import hashlib
import tarfile
import tempfile
from pathlib import Path

MAX_PART_BYTES = 25_000_000

Parts = dict[str, str]  # each part's SHA-256, by its file name, in order


def split(archive: Path, folder: Path, part_bytes: int = MAX_PART_BYTES) -> Parts:
    """Writes the archive into `folder` as numbered parts, in place of those of an earlier archive."""
    name = archive.name.partition(".")[0]
    for old in folder.glob(f"{name}-*.part"):
        old.unlink()
    parts: Parts = {}
    with archive.open("rb") as source:
        while data := source.read(part_bytes):
            path = folder / f"{name}-{len(parts) + 1}.part"
            path.write_bytes(data)
            parts[path.name] = hashlib.sha256(data).hexdigest()
    return parts


def missing(parts: Parts, folder: Path) -> list[str]:
    """Returns the parts that are not in `folder`, are damaged, or belong to another bundle."""
    return [
        name
        for name, checksum in parts.items()
        if not (folder / name).is_file()
        or hashlib.sha256((folder / name).read_bytes()).hexdigest() != checksum
    ]


def unpack(parts: Parts, folder: Path, destination: Path) -> None:
    """Joins the parts and extracts them. Files keep their times, so only changed ones are recompiled."""
    with tempfile.TemporaryFile(dir=destination) as joined:
        for name in parts:
            joined.write((folder / name).read_bytes())
        joined.seek(0)
        with tarfile.open(fileobj=joined) as archive:
            archive.extractall(destination, filter="data")
