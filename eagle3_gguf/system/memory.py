"""Finds out how much memory this process can count on, and how much a process has used."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

from eagle3_convert.files.text import lossy_text

_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# Each version of cgroups has its own folder, and its own names for the limits, the usage and evictable pages.
_VERSIONS = {
    "": (("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file")),
    "memory": (
        ("memory.limit_in_bytes",),
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}


def _read(path: Path) -> str:
    try:
        return lossy_text(path.read_bytes()).strip()
    except OSError:
        return ""


def _left_in_cgroups() -> Iterator[int]:
    """Yields the bytes left under each cgroup limit. A container's is at the root, and a service's deeper."""
    own = dict(re.findall(r"^\d+:(?:\S*,)?(memory|)(?:,\S*)?:/(.*)", _read(_OWN_CGROUPS), re.MULTILINE))
    for controller, (limits, usage, evictable) in _VERSIONS.items():
        group = Path(own.get(controller, ""))
        for folder in (_CGROUPS / controller / each for each in (group, *group.parents)):
            statistics = dict(re.findall(r"(\w+) (\d+)", _read(folder / "memory.stat")))
            held = int(_read(folder / usage) or 0) - sum(int(statistics.get(name, 0)) for name in evictable)
            texts = (_read(folder / name) for name in limits)
            yield from (max(int(text) - max(held, 0), 0) for text in texts if text.isdecimal())


def _left_under_ulimits() -> Iterator[int]:
    if sys.platform == "linux":
        used = (process := psutil.Process()).memory_info()
        for kind, held in ((psutil.RLIMIT_DATA, used.data), (psutil.RLIMIT_AS, used.vms)):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                yield max(limit - held, 0)


def has_address_space_limit() -> bool:
    """Returns whether `ulimit -v` is set, under which a mapped file counts even after its pages go."""
    return sys.platform == "linux" and psutil.Process().rlimit(psutil.RLIMIT_AS)[0] != psutil.RLIM_INFINITY


def available_memory() -> float:
    """Returns the bytes that this process can still allocate, under the tightest of the system's limits.

    On macOS all of the memory counts, because it compresses other programs' pages to make room.
    """
    system = psutil.virtual_memory()
    free = system.total if sys.platform == "darwin" else system.available
    return min([free, *_left_in_cgroups(), *_left_under_ulimits()])


def peak_memory(process: int) -> int | None:
    """Returns the most bytes that a running process has had resident, or failing that what it has now."""
    if found := re.search(r"VmHWM:\s+(\d+) kB", _read(Path(f"/proc/{process}/status"))):
        return 1024 * int(found[1])
    try:
        memory = psutil.Process(process).memory_info()
    except psutil.Error:
        return None
    return int(getattr(memory, "peak_wset", memory.rss))
