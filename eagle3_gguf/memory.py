"""How much memory this process can count on."""

import math
import os
import re
from contextlib import suppress
from pathlib import Path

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
