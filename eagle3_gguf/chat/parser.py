"""Splits a streaming answer into reasoning, content and tool calls."""

from eagle3_gguf.chat.reading import Answer, Event, Reading
from eagle3_gguf.chat.reasoning import Reasoning
from eagle3_gguf.chat.tools.form import Form


class AnswerParser:
    """The events add up to the same, however the text is cut."""

    def __init__(self, reasoning: Reasoning | None = None, form: Form | None = None) -> None:
        self._answer = Answer()
        self._reading = self._read(self._answer, reasoning, form)

    @staticmethod
    def _read(answer: Answer, reasoning: Reasoning | None, form: Form | None) -> Reading[None]:
        if reasoning:
            yield from reasoning.read(answer)
        yield from form.read(answer) if form else answer.rest(answer.content)

    def feed(self, text: str, *, last: bool = False) -> list[Event]:
        answer = self._answer
        answer.unread, answer.ended, answer.events = answer.unread + text, last, []
        next(self._reading, None)
        return answer.events
