"""Tunes glibc's heap, so that a long run does not hold more memory than it uses."""

import ctypes
import sys

_M_ARENA_MAX = -8


def _call_glibc(name: str, *arguments: int) -> None:
    if sys.platform == "linux" and (function := getattr(ctypes.CDLL(None), name, None)):
        function(*arguments)


def use_one_heap() -> None:
    """glibc gives each thread a heap of its own, which then stays as large as its largest request."""
    _call_glibc("mallopt", _M_ARENA_MAX, 1)


def release_free_memory() -> None:
    _call_glibc("malloc_trim", 0)
