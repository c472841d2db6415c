"""The grammar and the parser for tool calls, both of which follow from a `CallSyntax`."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from eagle3_gguf.text.answer_reader import AnswerReader, Reading
from eagle3_gguf.text.grammars.loosening import enforceable_tools
from eagle3_gguf.text.grammars.rules import ANYTHING, GAP, Rules
from eagle3_gguf.text.grammars.schema import Schema, add_schema
from eagle3_gguf.text.patterns import SPACE, any_of, exact, loose, loose_start
from eagle3_gguf.text.tools.parameters import add_parameters, read_parameters
from eagle3_gguf.text.tools.syntax import CallSyntax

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


@dataclass(frozen=True)
class TaggedFormat(ToolCallFormat):
    """A format that its `syntax` describes.

    `framing` is a pattern for the marks that a model of this family may write before a call.
    """

    syntax: ClassVar[CallSyntax]

    framing: str = ""

    @staticmethod
    def of(syntax: CallSyntax) -> type["TaggedFormat"]:
        """Returns the format that has this syntax."""
        return type("TemplateFormat", (TaggedFormat,), {"syntax": syntax})

    def _head(self, before: tuple[str, ...], name: str, again: str = "") -> str:
        """Returns a pattern for one of `before`, the pattern `name`, and the markup up to the arguments.

        `again` replaces `name` in markup that repeats the name.
        """
        after = any_of(loose(each, name=again or name) for each in self.syntax.after_name)
        starts = (loose(f"{each}$name").removesuffix(exact("$name")) for each in before)
        return any_of(starts) + name + after

    def _arguments(self, rules: Rules) -> dict[str, str]:
        """Returns the name of the rule for each tool's arguments."""

        def add(schema: Schema) -> str:
            if self.syntax.parameters:
                return add_parameters(rules, self.syntax.parameters, schema)
            return f"{GAP} {add_schema(rules, schema, sort_keys=self.syntax.sorts_keys)}"

        return rules.once(
            "arguments", lambda _: {name: add(each) for name, each in enforceable_tools(self.tools).items()}
        )

    def _call(self, rules: Rules, before: tuple[str, ...], lead: str = "", lazy: str = "") -> str:
        """Returns a rule for a call to any tool, which starts with the pattern `lead` and one of `before`.

        If the head is `lazy`, it ends the text that this terminal matches.
        """
        heads = {name: f"/{lead}{self._head(before, exact(name))}/" for name in self.tools}
        return rules.either(
            *(
                f"{rules.shortest(f'{heads[name]} & {lazy}') if lazy else heads[name]} {arguments}"
                for name, arguments in self._arguments(rules).items()
            )
        )

    def _closing(self, name: str) -> str:
        key = self.syntax.parameters.key if self.syntax.parameters else ""
        return SPACE + any_of(loose_start(each, name=name, unlike=key) for each in self.syntax.closing)

    def _after_first(self, rules: Rules) -> str:
        """Returns an expression for any further calls, and the closing."""

        def add(_: Rules) -> str:
            between = self.syntax.between if self.parallel else ()
            more = f"{self._call(rules, between, SPACE)}* " if between else ""
            return f"{more}/{self._closing(any_of(map(exact, self.tools)))}{SPACE}/"

        return rules.once("after the first call", add)

    def _after_trigger(self, rules: Rules, trigger: str) -> str:
        rests = tuple(each.removeprefix(trigger) for each in self.syntax.opening if each.startswith(trigger))
        return rules.once(("after", trigger), lambda _: self._call(rules, rests, SPACE))

    def after_opening(self, rules: Rules) -> str:
        """Returns an expression for all that follows the first trigger, including any further calls."""
        return f"{self._after_trigger(rules, self.syntax.triggers[0])} {self._after_first(rules)}"

    def calls(self, rules: Rules) -> str:
        # An opening that looks like JSON would get in the way of a response format, so it is a last resort.
        leading = [each for each in self.syntax.leading if not each or not self.syntax.opening]
        first = self._call(rules, (*self.syntax.opening, *leading), self.framing + SPACE)
        return f"{first} {self._after_first(rules)}"

    def _untriggered(self) -> tuple[str, ...]:
        return tuple(each for each in self.syntax.opening if not each.startswith(self.syntax.triggers))

    def text_or_calls(self, rules: Rules, text: str) -> str:
        firsts = [
            f"{rules.shortest(f'({ANYTHING} /{loose(each)}/) & {text}')} {self._after_trigger(rules, each)}"
            for each in self.syntax.triggers
        ]
        for openings, lead in ((self._untriggered(), "(?s:.*)"), (self.syntax.leading, r"\s*")):
            firsts += [self._call(rules, openings, lead, text)] if openings else []
        return f"{text} | {rules.either(*firsts)} {self._after_first(rules)}"

    def _read_arguments(self, answer: AnswerReader, name: str, closing: str) -> Reading[None]:
        if not self.syntax.parameters:
            yield from answer.skip_space()
            yield from answer.json_object(answer.arguments)
        elif (yield from read_parameters(answer, self.syntax.parameters, self.tools[name], closing)):
            answer.arguments("}")

    def read(self, answer: AnswerReader) -> Reading[None]:
        syntax, names = self.syntax, any_of(map(exact, self.tools))

        def head(before: tuple[str, ...]) -> str:
            return r"\s*" + self._head(before, f"(?P<name>{names})", names)

        signs = [*map(loose, syntax.triggers)]
        signs += [self._head(self._untriggered(), names)] if self._untriggered() else []
        closing = r"\s*" + self._closing(names)
        following = any_of([head(syntax.between or syntax.opening or syntax.leading), closing + r"\s*"])
        found = (yield from answer.match(head(syntax.leading))) if syntax.leading else None
        while True:
            while found and found["name"]:
                answer.call(found["name"])
                yield from self._read_arguments(answer, found["name"], closing)
                found = yield from answer.match(following, is_markup=True)
            if not signs:
                yield from answer.rest(answer.content)
                return
            if not (yield from answer.until_pattern(any_of(signs), answer.content, trim=True)):
                return
            if not (found := (yield from answer.match(head(syntax.opening), is_markup=True))):
                answer.content(answer.take(1))
