"""Splits a streaming answer into reasoning, content and tool calls."""

from eagle3_gguf.text.answer_reader import AnswerReader, Event, Reading
from eagle3_gguf.text.reasoning import Reasoning
from eagle3_gguf.text.tools.call_format import ToolCallFormat


class AnswerParser:
    """Parses one answer as its text arrives.

    `form` is the tool-call format, or None if no tool may be called. The events add up to the same answer
    wherever the text is split.
    """

    def __init__(self, reasoning: Reasoning | None = None, form: ToolCallFormat | None = None) -> None:
        self._answer = AnswerReader()
        self._reading = self._read(self._answer, reasoning, form)

    @staticmethod
    def _read(
        answer: AnswerReader, reasoning: Reasoning | None, form: ToolCallFormat | None
    ) -> Reading[None]:
        if reasoning:
            yield from reasoning.read(answer)
        yield from form.read(answer) if form else answer.rest(answer.content)

    def feed(self, text: str, *, last: bool = False) -> list[Event]:
        """Returns the events that `text` completes. With `last`, text that was held back comes out too."""
        answer = self._answer
        answer.unread, answer.ended, answer.events = answer.unread + text, last, []
        next(self._reading, None)
        return answer.events
