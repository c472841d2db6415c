"""Decides whether a forked child may use llama.cpp. One that may not gets an error, where it would hang.

A child has only the thread that forked it. It cannot use a lock that another thread held at that moment,
nor the parent's GPU or its connections to RPC workers.
"""

import os
import threading
import weakref

from eagle3_convert.errors import Eagle3Error

_locks: "weakref.WeakSet[threading.RLock]" = weakref.WeakSet()
_childrens_obstacle = ""  # why a child that is forked from now on cannot use llama.cpp
_obstacle = ""  # why this process cannot


def watched_lock() -> "threading.RLock":
    """Returns a new lock. A child that is forked while another thread holds it is refused."""
    _locks.add(lock := threading.RLock())
    return lock


def refuse_children(reason: str) -> None:
    """Refuses every child that is forked from now on. `reason` continues "This process was forked"."""
    global _childrens_obstacle
    _childrens_obstacle = reason


def is_refused_child() -> bool:
    return bool(_obstacle)


def check_fork() -> None:
    """Raises an error in a forked child that cannot use llama.cpp."""
    if _obstacle:
        raise Eagle3Error(
            f"This process was forked {_obstacle}, so it cannot run a model. Start it with "
            'multiprocessing.get_context("spawn"), or fork before importing Engine or Llama.'
        )


def _is_free(lock: "threading.RLock") -> bool:
    if is_free := lock.acquire(blocking=False):
        lock.release()
    return is_free


def _examine_child() -> None:
    global _obstacle
    _obstacle = _obstacle or _childrens_obstacle
    if not _obstacle and not all(map(_is_free, _locks)):
        _obstacle = "while another thread was using an engine"


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_examine_child)
