"""Recognises the reasoning that a model writes before its answer, in grammars and in parsing."""

import re
from dataclasses import dataclass, replace

from eagle3_gguf.llama.chat_template import ChatTemplate
from eagle3_gguf.text.answer_reader import AnswerReader, Reading
from eagle3_gguf.text.grammars.rules import ANYTHING, GAP, Rules, literal
from eagle3_gguf.text.patterns import SPACE, any_of, exact


@dataclass(frozen=True)
class ReasoningTags:
    """The tags that one family of models puts around its reasoning."""

    sign: str  # A chat template that holds this text uses these tags.
    start: str
    end: str
    direct: str = ""  # This opens an answer that has no reasoning, in families that mark that too.
    # Some families wrap each part of an answer in these marks. They are removed from the content.
    framing: tuple[str, ...] = ()
    lead: str = ""  # The model may write this before `start`.
    other_end: str = ""  # This one of the framing marks ends the reasoning too.
    recurs: bool = False  # The model may reason again after some content.
    # If the prompt ends with the first of these, the model must open its own turn by writing the second.
    reopening: tuple[str, str] | None = None
    variants: tuple["ReasoningTags", ...] = ()  # One of these applies instead if the prompt holds its sign.

    def markup(self) -> tuple[str, ...]:
        """Returns all the marks, so that the control tokens in them can be found."""
        others = (mark for variant in self.variants for mark in variant.markup())
        return (self.start, self.end, self.direct, *self.framing, *(self.reopening or ()), *others)

    def framing_pattern(self) -> str:
        """Returns a pattern for the few marks that may stand between two parts of an answer."""
        return f"(?: ?{any_of(map(exact, self.framing))}){{0,4}}" if self.framing else ""


def _tags_named(name: str) -> ReasoningTags:
    return ReasoningTags(f"<{name}>", f"<{name}>", f"</{name}>")


THINK = ReasoningTags("</think>", "<think>", "</think>")
_ASSISTANT = "<|start|>assistant"
_HARMONY_KINDS = ("", " json", " <|constrain|>json", " <|constrain|>JSON")
_HARMONY_HEADERS = (
    *(f"<|channel|>final{kind}<|message|>" for kind in _HARMONY_KINDS),
    "<|channel|>commentary<|message|>",
    "<|channel|>analysis<|message|>",
    # gpt-oss-20b sometimes writes one of these two before the real header.
    "<|channel|>commentary",
    "<|channel|>commentary to=assistant",
)
_GRANITE_RESPONSE = "between <response></response>"
_KNOWN_TAGS = (
    ReasoningTags(  # gpt-oss
        "<|channel|>analysis",
        "<|channel|>analysis<|message|>",
        "<|end|>",
        direct="<|channel|>final<|message|>",
        framing=("<|end|>", _ASSISTANT, *_HARMONY_HEADERS),
        recurs=True,
    ),
    ReasoningTags(  # Gemma 4. Its template ends the turn after a call that came with text, and its result.
        "<|channel>thought",
        "<|channel>thought",
        "<channel|>",
        lead="<|channel>",
        recurs=True,
        reopening=("<turn|>\n", "<|turn>model\n"),
    ),
    replace(  # Granite 3.3 wraps its answer only if it is told to think.
        THINK,
        sign=_GRANITE_RESPONSE,
        variants=(replace(THINK, sign=_GRANITE_RESPONSE, framing=("<response>", "</response>")),),
    ),
    replace(  # K2 Horizon has other tags for each reasoning effort.
        _tags_named("ifm|think"),
        variants=tuple(
            replace(_tags_named(name), framing=("</ifm|think>",), other_end="</ifm|think>")
            for name in ("ifm|think_fast", "ifm|think_faster")
        ),
    ),
    replace(THINK, sign="<beginning_of_sentence>"),  # MiniMax-M1 reasons, but its template never says so.
    ReasoningTags("[THINK]", "[THINK]", "[/THINK]"),  # Mistral
    ReasoningTags("<|inner_prefix|>", "<|inner_prefix|>", "<|inner_suffix|>"),  # Apertus
    ReasoningTags("<mm:think>", "<mm:think>", "</mm:think>", direct="</mm:think>"),  # MiniMax-M3
    ReasoningTags(">>>all", "<think>", "</think>", direct="all\n"),  # Functionary 3.2
    ReasoningTags(  # Cohere
        "<|START_THINKING|>",
        "<|START_THINKING|>",
        "<|END_THINKING|>",
        framing=("<|START_RESPONSE|>", "<|END_RESPONSE|>", "<|START_TEXT|>", "<|END_TEXT|>"),
    ),
    ReasoningTags(  # Apriel
        "[BEGIN FINAL RESPONSE]",
        "Here are my reasoning steps:",
        "[BEGIN FINAL RESPONSE]",
        framing=("[END FINAL RESPONSE]",),
    ),
    ReasoningTags(  # Kimi K3
        "<|open|>",
        "<|open|>think<|sep|>",
        "<|close|>think<|sep|>",
        framing=("<|open|>response<|sep|>", "<|close|>response<|sep|>", "<|close|>message<|sep|>"),
        other_end="<|open|>response<|sep|>",
    ),
    ReasoningTags(  # Muse
        "to=self",
        "to=self<|message|>",
        "<|eom|>",
        framing=("<|eom|>", _ASSISTANT, "to=user<|message|>", "to=commentary<|message|>"),
        recurs=True,
    ),
    ReasoningTags(  # Inkling
        "<|content_thinking|>",
        "<|content_thinking|>",
        "<|end_message|>",
        framing=("<|end_message|>", "<|message_model|>", "<|content_text|>"),
        lead="<|message_model|>",
        recurs=True,
    ),
    ReasoningTags(  # Solar
        "<|think|>",
        "<|think|>",
        "<|end|>",
        framing=("<|end|>", "<|begin|>assistant", "<|content|>"),
        recurs=True,
    ),
)
# This finds </think>, and its variants with a family's name, such as </seed:think> and </think:opensource>.
_THINK_END = re.compile(r"</((?:\w+[:|])?think(?::\w+)?)>")


def reasoning_tags_of(template: str) -> ReasoningTags | None:
    """Returns the tags that a chat template's source uses, or None if it has none that we know."""
    if known := next((tags for tags in _KNOWN_TAGS if tags.sign in template), None):
        return known
    names = _THINK_END.findall(template)
    name = next((each for each in names if each != "think"), "think")
    return (THINK if name == "think" else _tags_named(name)) if names else None


def tags_of_template(template: ChatTemplate) -> ReasoningTags | None:
    """Returns a template's tags, even if it puts them together from parts, so that its source lacks them."""
    turns = [
        {"role": "user", "content": "Hello"},
        {"role": "assistant", "content": "Hello", "reasoning_content": "Hello"},
    ]
    return reasoning_tags_of(template.source + template.try_render(turns, generation_prompt=False))


@dataclass(frozen=True)
class Reasoning:
    """Says whether one answer will start with reasoning, and builds the grammar and the parser for it."""

    marks: ReasoningTags = THINK  # Some models write these tags though their template has none.
    is_open: bool = False  # The prompt has already opened the reasoning.
    is_expected: bool = False  # The model may open it, so a grammar must allow that.
    inline: bool = False  # The reasoning stays in the content, with its tags.
    call_opening: str = ""  # This tag ends the reasoning too, for models that call a tool without closing it.
    turn_opening: str = ""  # The prompt has not opened the model's turn, so the answer starts with this.

    @classmethod
    def after(cls, prompt: str, continued: str, marks: ReasoningTags | None, *, inline: bool) -> "Reasoning":
        """Returns the state of the reasoning at the end of `prompt`.

        `continued` is the start of the answer, if the caller gave one. `marks` are the template's tags.
        """
        used, end = marks or THINK, prompt.rstrip()
        used = next((each for each in used.variants if each.sign in prompt), used)
        opening = used.reopening[1] if used.reopening and prompt.endswith(used.reopening[0]) else ""
        is_open = end.endswith(used.start) or continued.rfind(used.start) > continued.rfind(used.end)
        is_closed = end.endswith(used.end) and used.end not in used.framing
        return cls(
            used, is_open, bool(marks) and not continued and not is_closed, inline, turn_opening=opening
        )

    def before(self, rules: Rules, answer: str) -> str:
        """Returns a grammar expression for any reasoning, followed by the expression `answer`."""
        ends = filter(None, (self.marks.end, self.marks.other_end))
        thought = f"{ANYTHING} ({' | '.join(map(literal, ends))})"
        if self.is_open:
            return f"{rules.shortest(thought)} {GAP} {answer}"
        if not self.is_expected:
            return answer
        whole, direct = rules.shortest(f"{self._opening()} {thought}"), self.marks.direct
        return f"{whole} {GAP} {answer} | {literal(direct) + '?' if direct else ''} {answer}"

    def _opening(self) -> str:
        return f"/{self._lead()}{SPACE}/ {literal(self.marks.start)}"

    def _lead(self) -> str:
        """Returns a pattern for the mark that may come before the one that opens the reasoning."""
        return f"(?:{exact(self.marks.lead)})?" if self.marks.lead else ""

    def framed(self, answer: str) -> str:
        """Returns an expression for `answer` within any marks that this family puts around its content."""
        framing = self.marks.framing_pattern()
        return f"/{framing}{SPACE}/ {answer} /{framing}/" if framing else answer

    def until_call(self, rules: Rules) -> str | None:
        """Returns a rule for reasoning that runs into a tool call's opening tag, or None if none can."""
        if not self.call_opening or not (self.is_open or self.is_expected):
            return None
        start = "" if self.is_open else self._opening()
        return rules.shortest(f"{start} {ANYTHING} {literal(self.call_opening)}")

    def free_text(self, rules: Rules) -> str:
        """Returns a terminal for any answer that does not itself start with the reasoning's opening tag."""
        if self.is_open or not self.is_expected:
            return rules.terminal(ANYTHING)
        return rules.terminal(f"{ANYTHING} & ~({self._opening()} {ANYTHING})")

    def read(self, answer: AnswerReader) -> Reading[None]:
        """Parses the reasoning at the start of an answer, if there is any."""
        start, end, other_end = self.marks.start, self.marks.end, self.call_opening or self.marks.other_end
        if self.turn_opening:
            yield from answer.opens_with(self.turn_opening)
        if not self.is_open and not (yield from answer.match(rf"{self._lead()}\s*{exact(start)}")):
            if self.marks.direct:
                yield from answer.opens_with(self.marks.direct)
            return
        if self.inline:
            answer.content("" if self.is_open else start)
            if (yield from answer.until(end, answer.content, or_before=other_end)):
                answer.content(end)
            return
        yield from answer.skip_space()
        yield from answer.until(end, answer.reasoning, trim=True, or_before=other_end)
        yield from answer.skip_space()
