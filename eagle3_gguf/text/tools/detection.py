"""Finds out what a chat template does with tools, and in which format its model calls them."""

import re
from dataclasses import dataclass
from typing import Any

from eagle3_gguf.llama.chat_template import ChatTemplate
from eagle3_gguf.text.reasoning import THINK, tags_of_template
from eagle3_gguf.text.tools.call_format import TaggedFormat
from eagle3_gguf.text.tools.derivation import DESCRIPTION, SAMPLE_TOOLS, derive_syntax, printed_calls
from eagle3_gguf.text.tools.hermes import Hermes
from eagle3_gguf.text.tools.known import STATED, UNPRINTED, with_model_quirks
from eagle3_gguf.text.tools.literals import to_json
from eagle3_gguf.text.tools.llama3 import Llama3
from eagle3_gguf.text.tools.printing import (
    Turn,
    calls_as_text,
    print_calls,
    results_as_text,
    with_instruction,
)
from eagle3_gguf.text.tools.qwen_xml import QwenXml
from eagle3_gguf.text.tools.syntax import CallSyntax

# A template gets the first of these whose `sign` matches its sample call, before any syntax is derived.
FORMATS: tuple[type[TaggedFormat], ...] = (QwenXml, Hermes, Llama3)


def tool_variables(template: ChatTemplate, tools: list[dict[str, Any]]) -> dict[str, Any]:
    """Returns the variables that give a template the tools. FireFunction's reads them as JSON text."""
    as_text = {"functions": to_json(tools)} if template.reads("functions") else {}
    return as_text | {"tools": tools}


def detect_format(template: ChatTemplate) -> type[TaggedFormat] | None:
    """Returns the format in which the template's model writes calls, or None if nothing shows it."""
    variables = tool_variables(template, SAMPLE_TOOLS)
    printed = printed_calls(template, variables)
    if named := next((form for form in FORMATS if re.search(form.sign, printed)), None):
        return named
    syntax = next((syntax for sign, syntax in STATED if sign in template.source), None)
    if not syntax and (derived := derive_syntax(template, variables, tags_of_template(template) or THINK)):
        syntax = with_model_quirks(derived, template.source)
    syntax = syntax or next((syntax for sign, syntax in UNPRINTED if sign in template.source), None)
    if syntax is None:
        return None
    return Hermes if syntax == Hermes.syntax else TaggedFormat.of(syntax)


@dataclass(frozen=True)
class ToolSupport:
    """What one chat template does with tools. `form` is None if the model must be taught a format."""

    form: type[TaggedFormat] | None
    prints_tools: bool
    prints_calls: bool
    wants_text_arguments: bool  # The template fails unless a call's arguments are JSON text.

    @classmethod
    def of(cls, template: ChatTemplate) -> "ToolSupport":
        variables = tool_variables(template, SAMPLE_TOOLS)
        prompt = template.try_render([{"role": "user", "content": "Hello"}], variables)
        from_object = bool(printed_calls(template, variables))
        from_text = not from_object and bool(printed_calls(template, variables, arguments='{"a": "text_a"}'))
        return cls(detect_format(template), DESCRIPTION in prompt, from_object or from_text, from_text)

    @property
    def syntax(self) -> CallSyntax:
        """The syntax of the model's calls. A model with no format of its own is taught Hermes's."""
        return (self.form or Hermes).syntax

    def describe(self) -> str:
        """Returns a sentence for the log that says whose prompt describes tools, and how calls are read."""
        call = print_calls(self.syntax, [{"name": "f", "arguments": {"x": 1}}])
        prompt = (
            "Tools are described by the chat template's own prompt"
            if self.prints_tools
            else "The chat template has no prompt for tools, so ours is added to the system message"
        )
        if self.prints_tools and not self.form:
            prompt += ". It shows no format for calls, so this one is a guess"
        return f"{prompt}. Calls are read as {' '.join(call.split())}"


def spell_out(turns: list[Turn], tools: list[dict[str, Any]]) -> list[Turn]:
    """Rewrites a conversation with tools as plain system, user and assistant turns.

    Calls and results become text in the Hermes format, and the system message describes `tools`.
    """
    plain = results_as_text(calls_as_text(turns, Hermes.syntax))
    return with_instruction(plain, tools, Hermes.syntax) if tools else plain
