"""Turns token bytes into text that is safe to show."""

import codecs
from collections.abc import Iterable

from eagle3_convert.errors import Eagle3Error

MAX_STOPS = 256
MAX_STOP_LENGTH = 1024


class StoppingText:
    """Decodes an answer's bytes, holding back half a character and anything that may start a stop string."""

    def __init__(self, stops: str | Iterable[str] = ()) -> None:
        self._stops = [stops] if isinstance(stops, str) else list(stops)
        valid = all(isinstance(stop, str) and 0 < len(stop) <= MAX_STOP_LENGTH for stop in self._stops)
        if not valid or len(self._stops) > MAX_STOPS:
            raise Eagle3Error(
                f"A stop string (--stop) is empty or too long, or there are too many. "
                f"Give at most {MAX_STOPS}, each of 1 to {MAX_STOP_LENGTH} characters."
            )
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        self.stopped = False
        self.stop_string: str | None = None  # the one that was found

    def feed(self, data: bytes, *, last: bool = False) -> str:
        """Returns the text that `data` makes final. After the `last` bytes nothing is held back."""
        text = self._held + self._decoder.decode(data, final=last)
        if not self._stops:
            return text
        starts = [start for stop in self._stops if (start := text.find(stop)) >= 0]
        if starts:
            self.stopped = True
            self.stop_string = next(stop for stop in self._stops if text.startswith(stop, min(starts)))
            return text[: min(starts)]
        settled = len(text) if last else self._open_match(text)
        self._held = text[settled:]
        return text[:settled]

    def _open_match(self, text: str) -> int:
        """Returns where the longest suffix that could start a stop string begins."""
        starts = range(len(text))
        return next(
            (at for at in starts if any(stop.startswith(text[at:]) for stop in self._stops)), len(text)
        )
