"""Room for native code that recurses once for each character of a word, or each link of a schema."""

import re
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from eagle3_convert.errors import Eagle3Error

MAX_RUN = 200_000
_SAFE_RUN = 200  # on the smallest stacks that threads get
_STACK_BYTES = 256 << 20  # only what is used becomes resident

_Result = TypeVar("_Result")
_lock = threading.Lock()


def call_with_stack_for(text: str, tokenize: Callable[[], _Result]) -> _Result:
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
    with ThreadPoolExecutor(1) as pool:
        with _lock:  # the setting is the whole process's
            usual = threading.stack_size(_STACK_BYTES)
            try:
                result = pool.submit(function)
            finally:
                threading.stack_size(usual)
        return result.result()
