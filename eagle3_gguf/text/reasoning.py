"""Recognises the reasoning that a model writes before its answer, in grammars and in parsing."""

from dataclasses import dataclass

from eagle3_gguf.text.answer_reader import AnswerReader, Reading
from eagle3_gguf.text.grammars.rules import ANYTHING, GAP, Rules, literal


@dataclass(frozen=True)
class ReasoningTags:
    """The tags that one family of models puts around its reasoning."""

    sign: str  # A chat template that holds this text uses these tags.
    start: str
    end: str
    direct: str = ""  # This opens an answer that has no reasoning, in families that mark that too.


THINK = ReasoningTags("</think>", "<think>", "</think>")
_FINAL = "<|channel|>final<|message|>"
_KNOWN_TAGS = (
    ReasoningTags(
        "<|channel|>analysis", "<|channel|>analysis<|message|>", f"<|end|><|start|>assistant{_FINAL}", _FINAL
    ),
    ReasoningTags("<|channel>thought", "<|channel>thought", "<channel|>"),
    ReasoningTags("[THINK]", "[THINK]", "[/THINK]"),
    THINK,
)


def reasoning_tags_of(template: str) -> ReasoningTags | None:
    """Returns the tags that a chat template's source uses, or None if it has none that we know."""
    return next((tags for tags in _KNOWN_TAGS if tags.sign in template), None)


@dataclass(frozen=True)
class Reasoning:
    """Says whether one answer will start with reasoning, and builds the grammar and the parser for it."""

    marks: ReasoningTags = THINK  # Some models write these tags though their template has none.
    is_open: bool = False  # The prompt has already opened the reasoning.
    is_expected: bool = False  # The model may open it, so a grammar must allow that.
    inline: bool = False  # The reasoning stays in the content, with its tags.
    call_opening: str = ""  # This tag ends the reasoning too, for models that call a tool without closing it.

    @classmethod
    def after(cls, prompt: str, continued: str, marks: ReasoningTags | None, *, inline: bool) -> "Reasoning":
        """Returns the state of the reasoning at the end of `prompt`.

        `continued` is the start of the answer, if the caller gave one. `marks` are the template's tags.
        """
        used, end = marks or THINK, prompt.rstrip()
        is_open = end.endswith(used.start) or continued.rfind(used.start) > continued.rfind(used.end)
        return cls(used, is_open, bool(marks) and not continued and not end.endswith(used.end), inline)

    def before(self, rules: Rules, answer: str) -> str:
        """Returns a grammar expression for any reasoning, followed by the expression `answer`."""
        thought = f"{ANYTHING} {literal(self.marks.end)}"
        if self.is_open:
            return f"{rules.shortest(thought)} {GAP} {answer}"
        if not self.is_expected:
            return answer
        whole, direct = rules.shortest(f"{GAP} {literal(self.marks.start)} {thought}"), self.marks.direct
        return f"{whole} {GAP} {answer} | {literal(direct) if direct else ''} {answer}"

    def until_call(self, rules: Rules) -> str | None:
        """Returns a rule for reasoning that runs into a tool call's opening tag, or None if none can."""
        if not self.call_opening or not (self.is_open or self.is_expected):
            return None
        start = "" if self.is_open else f"{GAP} {literal(self.marks.start)}"
        return rules.shortest(f"{start} {ANYTHING} {literal(self.call_opening)}")

    def free_text(self, rules: Rules) -> str:
        """Returns a terminal for any answer that does not itself start with the reasoning's opening tag."""
        if self.is_open or not self.is_expected:
            return rules.terminal(ANYTHING)
        return rules.terminal(f"{ANYTHING} & ~({GAP} {literal(self.marks.start)} {ANYTHING})")

    def read(self, answer: AnswerReader) -> Reading[None]:
        """Parses the reasoning at the start of an answer, if there is any."""
        start, end = self.marks.start, self.marks.end
        found = start if self.is_open else (yield from answer.opens_with(start, self.marks.direct or start))
        if found != start:
            return
        if self.inline:
            answer.content("" if self.is_open else start)
            if (yield from answer.until(end, answer.content, or_before=self.call_opening)):
                answer.content(end)
            return
        yield from answer.skip_space()
        yield from answer.until(end, answer.reasoning, trim=True, or_before=self.call_opening)
        yield from answer.skip_space()
