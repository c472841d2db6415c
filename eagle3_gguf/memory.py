"""How much memory this process can count on, and keeping a long run from holding more than it uses."""

import ctypes
import math
import os
import re
import sys
from contextlib import suppress
from pathlib import Path

_M_ARENA_MAX = -8
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def available_memory() -> float:
    """Bytes, by the tightest figure that the system gives."""
    bounds = [math.inf]
    with suppress(AttributeError, ValueError, OSError):
        bounds.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with suppress(OSError):
        found = re.findall(r"MemAvailable: +(\d+) kB", Path("/proc/meminfo").read_text())
        bounds += [1024 * int(kilobytes) for kilobytes in found]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            bounds.append(int(Path(path).read_text()))
    return min(bounds)


def _call_glibc(name: str, *arguments: int) -> None:
    if sys.platform == "linux" and (function := getattr(ctypes.CDLL(None), name, None)):
        function(*arguments)


def share_one_heap() -> None:
    """glibc gives each thread a heap of its own, which then stays as large as its largest request."""
    _call_glibc("mallopt", _M_ARENA_MAX, 1)


def release_free_memory() -> None:
    _call_glibc("malloc_trim", 0)
