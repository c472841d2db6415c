"""Gives a large stack to native code that recurses for each character of a word, or each link of a schema."""

import re
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from eagle3_convert.errors import Eagle3Error
from eagle3_gguf.process.forks import watched_lock

MAX_RUN = 200_000
_SAFE_RUN = 200  # A run of this length is safe on the smallest stack that a thread gets.
_STACK_BYTES = 256 << 20  # Only the part that is used becomes resident.

_Result = TypeVar("_Result")
_lock = watched_lock()


def call_with_stack_for(text: str, tokenize: Callable[[], _Result]) -> _Result:
    """Calls `tokenize` on a stack that is deep enough for the longest unbroken run in `text`."""
    longest = max((match.end() - match.start() for match in re.finditer(r"\S+|\s+", text)), default=0)
    if longest <= _SAFE_RUN:
        return tokenize()
    if longest > MAX_RUN:
        raise Eagle3Error(
            f"The prompt has an unbroken run of {longest} characters, and the limit is {MAX_RUN}. "
            "Break it into lines or words."
        )
    return call_on_deep_stack(tokenize)


def call_on_deep_stack(function: Callable[[], _Result]) -> _Result:
    """Calls `function` on a new thread with a large stack, and returns its result."""
    with ThreadPoolExecutor(1) as pool:
        with _lock:  # The stack size is a setting of the whole process.
            usual = threading.stack_size(_STACK_BYTES)
            try:
                result = pool.submit(function)
            finally:
                threading.stack_size(usual)
        return result.result()
