"""How a long run speaks of itself: in plain lines, which suit a log as well as a terminal."""

import time

_LINE_SECONDS = 30


class Ticker:
    def __init__(self, seconds: float = _LINE_SECONDS) -> None:
        self._seconds, self._last = seconds, time.monotonic()

    def is_due(self) -> bool:
        if due := (now := time.monotonic()) - self._last >= self._seconds:
            self._last = now
        return due


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
