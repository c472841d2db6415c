"""This module helps a long run to report progress in plain lines, which suit a log as well as a terminal."""

import time

_LINE_SECONDS = 30


class Ticker:
    """A timer for something that should happen at most once in so many seconds."""

    def __init__(self, seconds: float = _LINE_SECONDS) -> None:
        self._seconds, self._last = seconds, time.monotonic()

    def is_due(self) -> bool:
        """Returns whether the interval has passed, and if so starts the next one."""
        if due := (now := time.monotonic()) - self._last >= self._seconds:
            self._last = now
        return due


def duration(seconds: float) -> str:
    """Formats a time in seconds, minutes or hours."""
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
