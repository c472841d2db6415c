"""Measures how much memory a process holds, on any system."""

import os
import subprocess
import sys
import time
from contextlib import suppress

import psutil

from eagle3_gguf.system import memory

_RSS_UNIT = 1 if sys.platform == "darwin" else 1024
_SAMPLE_SECONDS = 0.01


def resident_bytes(pid: int | None = None) -> int:
    """Counts a process with its children, since a venv's Python on Windows only launches the real one."""
    process = psutil.Process(pid)
    return sum(each.memory_info().rss for each in (process, *process.children(recursive=True)))


def peak_memory() -> int:
    """Returns the most bytes that this process has had resident."""
    if sys.platform != "darwin":  # On Linux, getrusage would count the parent's peak too.
        peak = memory.peak_memory(os.getpid())
        assert peak is not None
        return peak
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def wait_for_peak(child: "subprocess.Popen[bytes]") -> int:
    """Waits for a child to end, and returns its peak bytes. They are sampled if the system keeps no peak."""
    if hasattr(os, "wait4"):
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
        return int(usage.ru_maxrss) * _RSS_UNIT
    peak = 0
    while child.poll() is None:
        with suppress(psutil.Error):  # it has just ended
            peak = max(peak, resident_bytes(child.pid))
        time.sleep(_SAMPLE_SECONDS)
    return peak
