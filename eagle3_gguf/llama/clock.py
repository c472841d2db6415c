"""Measures how much of a round is spent inside llama.cpp."""

import time
from typing import Any


class Clock:
    """Adds up the time of the calls that are made through it. A target and its drafter use the same one."""

    seconds = 0.0

    def call(self, function: Any, *arguments: Any) -> Any:
        started = time.perf_counter()
        result = function(*arguments)
        self.seconds += time.perf_counter() - started
        return result
