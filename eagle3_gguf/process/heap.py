"""Tunes glibc's heap, so that a long run does not hold more memory than it uses."""

import ctypes
import sys

_M_ARENA_MAX = -8


def _call_glibc(name: str, *arguments: int) -> None:
    if sys.platform == "linux" and (function := getattr(ctypes.CDLL(None), name, None)):
        function(*arguments)


def use_one_heap() -> None:
    """Stops glibc from giving each thread a heap, which would stay as large as its largest request."""
    _call_glibc("mallopt", _M_ARENA_MAX, 1)


def release_free_memory() -> None:
    """Hands the heap's free pages back to the system."""
    _call_glibc("malloc_trim", 0)
