"""The parts from which parsers of a streaming answer are built.

A parser is a generator that yields whenever it needs more text, so it can be written as if the whole answer
were there. It calls another with `yield from`.
"""

from collections.abc import Callable, Generator
from typing import Literal, NamedTuple, TypeVar

import regex

from eagle3_gguf.text.patterns import longest, may_grow, undecided_from

_Result = TypeVar("_Result")
# A step of a parser yields to wait for more text, and then returns its result.
Reading = Generator[None, None, _Result]
# A sink receives text as soon as it is known where that text belongs.
Sink = Callable[[str], object]


class Event(NamedTuple):
    """A fragment of a parsed answer.

    The text of a "call" is its function's name, and "arguments" follow it.
    """

    kind: Literal["content", "reasoning_content", "call", "arguments"]
    text: str


class AnswerReader:
    """Holds the text that is not parsed yet, and the events that were found so far.

    `content`, `reasoning`, `call` and `arguments` are sinks that add an event of their kind. `ended` is set
    once no more text will come.
    """

    def __init__(self) -> None:
        self.unread = ""
        self.ended = False
        self.events: list[Event] = []

    def content(self, text: str) -> None:
        self._add(Event("content", text))

    def reasoning(self, text: str) -> None:
        self._add(Event("reasoning_content", text))

    def call(self, name: str) -> None:
        self._add(Event("call", name))

    def arguments(self, text: str) -> None:
        self._add(Event("arguments", text))

    def _add(self, event: Event) -> None:
        if event.text:
            self.events.append(event)

    def take(self, count: int) -> str:
        """Removes and returns the first `count` unread characters."""
        taken, self.unread = self.unread[:count], self.unread[count:]
        return taken

    def opens_with(self, *markers: str) -> Reading[str | None]:
        """Consumes and returns the marker that comes next, after any white space.

        If none of them does, it consumes nothing and returns None.
        """
        while True:
            text = self.unread.lstrip()
            if found := next((marker for marker in markers if text.startswith(marker)), None):
                self.unread = text[len(found) :]
                return found
            if self.ended or not any(marker.startswith(text) for marker in markers):
                return None
            yield

    def skip_space(self) -> Reading[None]:
        while not self.unread.strip() and not self.ended:
            yield
        self.unread = self.unread.lstrip()

    def until(self, marker: str, sink: Sink, *, trim: bool = False, or_before: str = "") -> Reading[bool]:
        """Sends the text before `marker` to `sink`, consumes the marker, and returns whether it came.

        `trim` drops white space before the marker. `or_before` is a second marker to stop at, which stays
        unread.
        """
        markers = (marker, or_before) if or_before else (marker,)
        while (
            not (found := [at for each in markers if (at := self.unread.find(each)) >= 0]) and not self.ended
        ):
            # Any tail that could be the start of a marker is held back.
            starts = range(max(len(self.unread) - max(map(len, markers)), 0), len(self.unread) + 1)
            held = next(at for at in starts if any(each.startswith(self.unread[at:]) for each in markers))
            sink(self.take(len(self.unread[:held].rstrip()) if trim else held))
            yield
        before = self.take(min(found, default=len(self.unread)))
        sink(before.rstrip() if trim and found else before)
        self.unread = self.unread.removeprefix(marker)
        return bool(found)

    def until_pattern(self, pattern: str, sink: Sink, *, trim: bool = False) -> Reading[bool]:
        """Sends the text before the first match to `sink`, and returns whether one came. It stays unread."""
        while True:
            found = longest(pattern).search(self.unread)
            held = len(self.unread) if self.ended else undecided_from(pattern, self.unread)
            if found and found.start() <= held:
                before = self.take(found.start())
                sink(before.rstrip() if trim else before)
                return True
            sink(self.take(len(self.unread[:held].rstrip()) if trim and not self.ended else held))
            if self.ended:
                return False
            yield

    def comes_next(self, pattern: str) -> Reading[bool]:
        """Returns whether the unread text starts with a match, and consumes nothing."""
        while not (found := longest(pattern).match(self.unread)):
            if self.ended or not may_grow(pattern, self.unread):
                break
            yield
        return bool(found)

    def match(self, pattern: str, *, is_markup: bool = False) -> Reading["regex.Match[str] | None"]:
        """Consumes and returns the longest match at the start of the unread text, if there is one.

        With `is_markup`, the start of a match is consumed too if the answer ends in the middle of it.
        """
        while (is_unfinished := may_grow(pattern, self.unread)) and not self.ended:
            yield
        found = longest(pattern).match(self.unread)
        self.take(len(self.unread) if is_unfinished and is_markup else found.end() if found else 0)
        return found

    def collect(self, marker: str) -> Reading[tuple[str, bool]]:
        """Consumes up to and including `marker`. Returns the text before it, and whether it came."""
        parts: list[str] = []
        found = yield from self.until(marker, parts.append)
        return "".join(parts), found

    def json_object(self, sink: Sink) -> Reading[None]:
        """Sends the JSON object that comes next to `sink`, as its text arrives."""
        depth, in_string, escaped = 0, False, False
        while True:
            for index, character in enumerate(self.unread):
                if in_string:
                    in_string, escaped = escaped or character != '"', not escaped and character == "\\"
                    continue
                in_string, depth = character == '"', depth + (character == "{") - (character == "}")
                if character == "}" and not depth:
                    sink(self.take(index + 1))
                    return
            sink(self.take(len(self.unread)))
            if self.ended:
                return
            yield

    def rest(self, sink: Sink) -> Reading[None]:
        """Sends all the remaining text to `sink`."""
        while True:
            sink(self.take(len(self.unread)))
            if self.ended:
                return
            yield
