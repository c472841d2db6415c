"""The ways in which models mark the reasoning before an answer."""

from dataclasses import dataclass

from eagle3_gguf.text.answer_reader import AnswerReader, Reading
from eagle3_gguf.text.grammars.rules import ANYTHING, GAP, Rules, literal


@dataclass(frozen=True)
class ReasoningTags:
    sign: str  # in a template that uses them
    start: str
    end: str
    direct: str = ""  # starts an answer that has no reasoning


THINK = ReasoningTags("</think>", "<think>", "</think>")
_FINAL = "<|channel|>final<|message|>"
_KNOWN = (
    ReasoningTags(
        "<|channel|>analysis", "<|channel|>analysis<|message|>", f"<|end|><|start|>assistant{_FINAL}", _FINAL
    ),
    ReasoningTags("<|channel>thought", "<|channel>thought", "<channel|>"),
    ReasoningTags("[THINK]", "[THINK]", "[/THINK]"),
    THINK,
)


def reasoning_tags_of(template: str) -> ReasoningTags | None:
    return next((marks for marks in _KNOWN if marks.sign in template), None)


@dataclass(frozen=True)
class Reasoning:
    """Where one answer stands, given its prompt."""

    marks: ReasoningTags = THINK  # some models use these though their template does not
    is_open: bool = False  # the prompt has started it
    is_expected: bool = False  # so a grammar must leave room for it
    inline: bool = False  # it stays in the content, with its marks
    call_opening: str = ""  # ends it too, in models that may call a tool without closing it

    @classmethod
    def after(cls, prompt: str, continued: str, marks: ReasoningTags | None, *, inline: bool) -> "Reasoning":
        """`continued` is the start of the answer, where the caller gave one."""
        used, end = marks or THINK, prompt.rstrip()
        is_open = end.endswith(used.start) or continued.rfind(used.start) > continued.rfind(used.end)
        return cls(used, is_open, bool(marks) and not continued and not end.endswith(used.end), inline)

    def before(self, rules: Rules, answer: str) -> str:
        """An expression for any reasoning, and then `answer`."""
        thought = f"{ANYTHING} {literal(self.marks.end)}"
        if self.is_open:
            return f"{rules.shortest(thought)} {GAP} {answer}"
        if not self.is_expected:
            return answer
        whole, direct = rules.shortest(f"{GAP} {literal(self.marks.start)} {thought}"), self.marks.direct
        return f"{whole} {GAP} {answer} | {literal(direct) if direct else ''} {answer}"

    def until_call(self, rules: Rules) -> str | None:
        """A rule for reasoning that a call ends, with the call's opening."""
        if not self.call_opening or not (self.is_open or self.is_expected):
            return None
        start = "" if self.is_open else f"{GAP} {literal(self.marks.start)}"
        return rules.shortest(f"{start} {ANYTHING} {literal(self.call_opening)}")

    def free_text(self, rules: Rules) -> str:
        """A terminal for any answer, which must not swallow the reasoning."""
        if self.is_open or not self.is_expected:
            return rules.terminal(ANYTHING)
        return rules.terminal(f"{ANYTHING} & ~({GAP} {literal(self.marks.start)} {ANYTHING})")

    def read(self, answer: AnswerReader) -> Reading[None]:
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
