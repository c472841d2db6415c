"""Writes files with `torch.save`, and changes or damages them."""

import io
import pickletools
import random
import zipfile
from collections.abc import Mapping
from typing import Any

import torch

_INSTRUCTIONS = [opcode.code.encode("latin-1") for opcode in pickletools.opcodes]


def saved(value: Any, *, legacy: bool = False, **options: Any) -> bytes:
    """Returns the file in the zip format, or in the one that torch used before 1.6."""
    torch.save(value, file := io.BytesIO(), _use_new_zipfile_serialization=not legacy, **options)
    return file.getvalue()


def _members(archive: bytes) -> dict[str, bytes]:
    with zipfile.ZipFile(io.BytesIO(archive)) as opened:
        return {name.partition("/")[2]: opened.read(name) for name in opened.namelist()}


def with_members(
    archive: bytes, changes: Mapping[str, bytes | None], compression: int = zipfile.ZIP_STORED
) -> bytes:
    """Returns the archive with some members replaced, and with right checksums. None removes a member."""
    with zipfile.ZipFile(file := io.BytesIO(), "w", compression) as written:
        for name, data in {**_members(archive), **changes}.items():
            if data is not None:
                written.writestr(f"archive/{name}", data)
    return file.getvalue()


def _damaged_pickle(data: bytes, skipped: int, chance: random.Random) -> bytes:
    """Changes one instruction of the pickle that follows `skipped` others."""
    stream = io.BytesIO(data)
    for _ in range(skipped + 1):
        starts = [start or 0 for _, _, start in pickletools.genops(stream)]
    index, other = chance.randrange(len(starts) - 1), chance.randrange(len(starts) - 1)
    old, borrowed = (data[starts[each] : starts[each + 1]] for each in (index, other))
    choices = [b"", borrowed, borrowed + old, chance.choice(_INSTRUCTIONS) + old[1:]]
    choices += [old[:1] + chance.randbytes(len(old) - 1), b"J" + chance.randbytes(4)]
    return data[: starts[index]] + chance.choice(choices) + data[starts[index + 1] :]


def damaged(data: bytes, chance: random.Random) -> bytes:
    """Returns the file with its pickle damaged, its first or last bytes damaged, or its end cut off."""
    kind = chance.random()
    if kind < 0.05:
        return data[: chance.randrange(len(data))]
    if kind < 0.4:  # The pickle comes first, and an archive's directory comes last.
        place = chance.randrange(-min(len(data), 2000), min(len(data), 500)) % len(data)
        patch = chance.choice([chance.randbytes(1), bytes(4), b"\xff" * 4])
        return data[:place] + patch + data[place + len(patch) :]
    if not data.startswith(b"PK"):
        return _damaged_pickle(data, chance.choice([3, 3, 3, 4]), chance)
    return with_members(data, {"data.pkl": _damaged_pickle(_members(data)["data.pkl"], 0, chance)})
