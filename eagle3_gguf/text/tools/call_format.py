"""The base classes of the tool-call formats. `detection.FORMATS` lists the formats themselves."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from eagle3_gguf.text.answer_reader import AnswerReader, Reading
from eagle3_gguf.text.grammars.rules import ANYTHING, GAP, Rules, literal
from eagle3_gguf.text.grammars.schema import Schema

OPENING, CLOSING = "<tool_call>", "</tool_call>"


@dataclass(frozen=True)
class ToolCallFormat(ABC):
    """The grammar and the parser for one way of writing tool calls, given one request's tools.

    `tools` maps the name of each tool that may be called to the schema of its parameters. `parallel` allows
    several calls in one answer. The grammar keeps every call well formed, so the only fault that the parser
    must expect is an answer that is cut short.
    """

    # This pattern matches how a chat template of this format prints a call to the function `probe`.
    sign: ClassVar[str]
    # These markers may be control tokens, which an answer must then print for the parser to see them.
    markers: ClassVar[tuple[str, ...]] = ()
    # Some models open a call without closing their reasoning. This is the tag that then ends it.
    ends_reasoning: ClassVar[str] = ""

    tools: dict[str, Schema]
    parallel: bool = True

    @abstractmethod
    def calls(self, rules: Rules) -> str:
        """Returns a grammar expression for an answer that consists only of calls."""

    @abstractmethod
    def text_or_calls(self, rules: Rules, text: str) -> str:
        """Returns an expression that lets the model choose whether to call. `text` matches any answer."""

    @abstractmethod
    def read(self, answer: AnswerReader) -> Reading[None]:
        """Parses the answer, after any reasoning, into content, calls and arguments."""


class TaggedFormat(ToolCallFormat):
    """A format whose calls stand between <tool_call> tags, and may follow some text."""

    markers = (OPENING, CLOSING)

    @abstractmethod
    def _call(self, rules: Rules, name: str) -> str:
        """Returns an expression for what stands between the tags in a call to the tool `name`."""

    @abstractmethod
    def _read_call(self, answer: AnswerReader) -> Reading[None]:
        """Parses what stands between the tags."""

    def _read_name(self, answer: AnswerReader, before: str, after: str) -> Reading[str | None]:
        """Starts a call, and returns its name, which stands between `before` and `after`.

        If the answer ends before the name does, the text becomes content and the result is None.
        """
        head, is_whole = yield from answer.collect(after)
        if not is_whole:
            answer.content(OPENING + head)
            return None
        answer.call(name := head.partition(before)[2])
        return name

    def after_opening(self, rules: Rules) -> str:
        """Returns an expression for all that follows the first opening tag, including any further calls."""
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
