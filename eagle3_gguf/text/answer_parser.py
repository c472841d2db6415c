"""Splits a streaming answer into reasoning, content and tool calls."""

from eagle3_gguf.text.answer_reader import AnswerReader, Event, Reading
from eagle3_gguf.text.patterns import any_of, exact
from eagle3_gguf.text.reasoning import Reasoning, ReasoningTags
from eagle3_gguf.text.tools.call_format import ToolCallFormat


class _Unframer:
    """Removes the marks that some families put around their content, and the white space next to them.

    It also sets apart any reasoning that comes later than the start of the answer.
    """

    def __init__(self, tags: ReasoningTags) -> None:
        self._tags = tags
        self._pattern = any_of(map(exact, tags.framing + (tags.start, tags.end) * tags.recurs))
        self._restart()

    def _restart(self) -> None:
        self._content = AnswerReader()
        self._reading = self._read(self._content)

    def _read(self, content: AnswerReader) -> Reading[None]:
        while (yield from content.until_pattern(self._pattern, content.content, trim=True)):
            mark = yield from content.match(self._pattern)
            yield from content.skip_space()
            if mark and mark[0] == self._tags.start:
                yield from content.until(self._tags.end, content.reasoning, trim=True)
                yield from content.skip_space()

    def _feed(self, text: str, *, last: bool) -> list[Event]:
        events = _advance(self._content, self._reading, text, last=last)
        if last:
            self._restart()
        return events

    def filter(self, events: list[Event], *, last: bool) -> list[Event]:
        kept = []
        for event in events:
            if event.kind == "content":
                kept += self._feed(event.text, last=False)
            else:
                kept += [*self._feed("", last=True), event] if event.kind == "call" else [event]
        return kept + self._feed("", last=True) if last else kept


def _advance(answer: AnswerReader, reading: Reading[None], text: str, *, last: bool) -> list[Event]:
    """Gives a parser more text, and returns the events that it finds."""
    answer.unread, answer.ended, answer.events = answer.unread + text, last, []
    next(reading, None)
    return answer.events


class AnswerParser:
    """Parses one answer as its text arrives.

    `form` is the tool-call format, or None if no tool may be called. The events add up to the same answer
    wherever the text is split.
    """

    def __init__(self, reasoning: Reasoning | None = None, form: ToolCallFormat | None = None) -> None:
        self._answer = AnswerReader()
        self._reading = self._read(self._answer, reasoning, form)
        tags = reasoning.marks if reasoning and not reasoning.inline else None
        self._unframer = _Unframer(tags) if tags and (tags.framing or tags.recurs) else None

    @staticmethod
    def _read(
        answer: AnswerReader, reasoning: Reasoning | None, form: ToolCallFormat | None
    ) -> Reading[None]:
        if reasoning:
            yield from reasoning.read(answer)
        yield from form.read(answer) if form else answer.rest(answer.content)

    def feed(self, text: str, *, last: bool = False) -> list[Event]:
        """Returns the events that `text` completes. With `last`, text that was held back comes out too."""
        events = _advance(self._answer, self._reading, text, last=last)
        return self._unframer.filter(events, last=last) if self._unframer else events
