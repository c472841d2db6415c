"""What the forms have in common."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from eagle3_gguf.text.answer_reader import AnswerReader, Reading
from eagle3_gguf.text.grammars.rules import ANYTHING, GAP, Rules, literal
from eagle3_gguf.text.grammars.schema import Schema

OPENING, CLOSING = "<tool_call>", "</tool_call>"


@dataclass(frozen=True)
class ToolCallFormat(ABC):
    """A grammar holds every call to its form, so a reader need only expect that the answer is cut short."""

    sign: ClassVar[str]  # a pattern for how a template of this form prints a call to `probe`

    tools: dict[str, Schema]  # the parameters of each that may be called
    parallel: bool = True

    @abstractmethod
    def calls(self, rules: Rules) -> str:
        """An expression for an answer that is only calls."""

    @abstractmethod
    def text_or_calls(self, rules: Rules, text: str) -> str:
        """One that leaves the choice to the model. `text` is a terminal for any answer."""

    @abstractmethod
    def read(self, answer: AnswerReader) -> Reading[None]: ...


class TaggedFormat(ToolCallFormat):
    """Calls in <tool_call> tags, which may follow some text."""

    @abstractmethod
    def _call(self, rules: Rules, name: str) -> str:
        """An expression for what stands between the tags."""

    @abstractmethod
    def _read_call(self, answer: AnswerReader) -> Reading[None]: ...

    def _read_name(self, answer: AnswerReader, before: str, after: str) -> Reading[str | None]:
        """Starts a call. One that is cut short before its name is whole stays text."""
        head, is_whole = yield from answer.collect(after)
        if not is_whole:
            answer.content(OPENING + head)
            return None
        answer.call(name := head.partition(before)[2])
        return name

    def after_opening(self, rules: Rules) -> str:
        call = rules.either(*(self._call(rules, name) for name in self.tools))
        closed = rules.rule(f"{call} {rules.terminal(f'{GAP} {literal(CLOSING)}')}")
        more = f"({rules.terminal(f'{GAP} {literal(OPENING)}')} {closed})*"
        return f"{closed} {more}" if self.parallel else closed

    def calls(self, rules: Rules) -> str:
        return f"{literal(OPENING)} {self.after_opening(rules)}"

    def text_or_calls(self, rules: Rules, text: str) -> str:
        lead = rules.shortest(f"({ANYTHING} {literal(OPENING)}) & {text}")
        return f"{text} | {lead} {self.after_opening(rules)}"

    def read(self, answer: AnswerReader) -> Reading[None]:
        while (yield from answer.until(OPENING, answer.content, trim=True)):
            yield from self._read_call(answer)
            yield from answer.collect(CLOSING)
            yield from answer.skip_space()
