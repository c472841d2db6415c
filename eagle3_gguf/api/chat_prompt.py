"""Turns a chat request into a prompt, and says how its answer will be written."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from eagle3_gguf.api.openai.requests import (
    Call,
    ChatRequest,
    Message,
    NamedTool,
    RequestError,
    Tool,
    ToolCall,
)
from eagle3_gguf.llama.chat_template import ChatTemplate, TemplateRefusalError, continues
from eagle3_gguf.llama.template_sandbox import time_limit
from eagle3_gguf.text.history import render_all, with_arguments
from eagle3_gguf.text.reasoning import THINK, Reasoning, ReasoningTags, tags_of_template
from eagle3_gguf.text.tools.call_format import ToolCallFormat
from eagle3_gguf.text.tools.detection import ToolSupport, spell_out, tool_variables
from eagle3_gguf.text.tools.hermes import Hermes
from eagle3_gguf.text.tools.literals import to_json
from eagle3_gguf.text.tools.printing import Turn, calls_as_text, with_instruction
from eagle3_gguf.text.tools.signature import plain_schema

_ROLES = {"developer": "system", "function": "tool"}


@dataclass(frozen=True)
class Chat:
    """A rendered chat prompt, and what the grammar and the parser must know about its answer.

    `form` is the tool-call format, or None if no tool may be called. `must_call` forbids a plain answer.
    """

    prompt: str
    reasoning: Reasoning
    form: ToolCallFormat | None
    must_call: bool


def _template_call(call: Call) -> dict[str, Any]:
    """Returns a call as chat templates expect it, with its arguments as an object if they parse."""
    arguments = call.arguments or "{}"
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    return {"name": call.name, "arguments": arguments}


def _template_turn(message: Message, separator: str) -> Turn:
    """Returns a message as chat templates expect it, with its parts joined by `separator`."""
    content = message.content or ""
    text = (
        content if isinstance(content, str) else separator.join(part.text or part.refusal for part in content)
    )
    turn = message.model_dump(include={"name", "reasoning_content", "tool_call_id"}, exclude_none=True)
    if "reasoning_content" in turn:  # transformers gives it this name too, which gpt-oss's template reads.
        turn["thinking"] = turn["reasoning_content"]
    if calls := message.tool_calls or (message.function_call and [ToolCall(function=message.function_call)]):
        turn["tool_calls"] = [
            call.model_dump(exclude_none=True) | {"function": _template_call(call.function)} for call in calls
        ]
    return {"role": _ROLES.get(message.role, message.role), "content": text} | turn


def _tool_spellings(tools: list[Tool]) -> Iterator[list[dict[str, Any]]]:
    """Yields the tools as the client sent them, and then in simpler forms in case the template fails."""
    yield [tool.as_sent() for tool in tools]
    yield (complete := [tool.model_dump() for tool in tools])
    functions = [tool["function"] for tool in complete]
    yield [
        {"type": "function", "function": each | {"parameters": plain_schema(each["parameters"])}}
        for each in functions
    ]


def _callable_tools(request: ChatRequest) -> dict[str, dict[str, Any]]:
    """Returns the parameters' schema, by name, of each tool that `tool_choice` lets the model call."""
    tools: dict[str, dict[str, Any]] = {}
    for tool in request.tools:
        name, parameters = tool.function.name, tool.function.parameters
        if name in tools:
            raise RequestError(f"The tool {name} is given twice. Rename or drop one.", "tools")
        if parameters.get("type") in ("array", "boolean", "integer", "null", "number", "string"):
            raise RequestError(f"The parameters of {name} have another type than object. Use that.", "tools")
        tools[name] = (parameters or {"properties": {}}) | {"type": "object"}
    choice = request.tool_choice
    if isinstance(choice, NamedTool):
        tools = {name: each for name, each in tools.items() if name == choice.function.name}
    if not tools and choice not in ("none", "auto"):
        raise RequestError("tool_choice asks for a tool that is not in tools. Add it there.", "tool_choice")
    return {} if choice == "none" else tools


class ChatWriter:
    """Renders chat requests with one template. A request may override `variables` and `reasoning_format`."""

    def __init__(self, template: ChatTemplate, variables: dict[str, Any], reasoning_format: str) -> None:
        self._template, self._variables, self._reasoning_format = template, variables, reasoning_format

    @cached_property
    def marks(self) -> ReasoningTags | None:
        """The marks that open and close the model's reasoning, or None if its template shows none."""
        return tags_of_template(self._template)

    @cached_property
    def tool_support(self) -> ToolSupport:
        return ToolSupport.of(self._template)

    def markup(self) -> tuple[str, ...]:
        """Returns the markup that the parser must see, even where it consists of control tokens."""
        return (*(self.marks or THINK).markup(), *self.tool_support.syntax.markup())

    def _variables_of(self, request: ChatRequest) -> dict[str, Any]:
        variables = self._variables | request.chat_template_kwargs
        if request.reasoning_effort == "none":
            variables["enable_thinking"] = False
        elif request.reasoning_effort:
            variables["reasoning_effort"] = request.reasoning_effort
        if not isinstance(variables.get("enable_thinking", True), bool):
            raise RequestError(
                "enable_thinking is not a boolean. Give true or false.", "chat_template_kwargs"
            )
        return variables

    def _adapted(self, turns: list[Turn]) -> list[Turn]:
        """Writes earlier calls as text if the template would not print them."""
        support = self.tool_support
        if not support.form and not support.prints_tools:
            return spell_out(turns, [])
        if not support.prints_calls:
            return calls_as_text(turns, support.syntax)
        return turns

    def _render(self, turns: list[Turn], variables: dict[str, Any]) -> str:
        if any("tool_calls" in turn for turn in turns) and self.tool_support.wants_text_arguments:
            turns = with_arguments(turns, lambda each: each if isinstance(each, str) else to_json(each))
        return self._template.render(turns, variables)

    def _prompt(self, turns: list[Turn], tools: list[Tool], variables: dict[str, Any]) -> str:
        if not tools and not any("tool_calls" in turn or turn["role"] == "tool" for turn in turns):
            return render_all(turns, partial(self._render, variables=variables), Hermes.syntax)
        turns, syntax = self._adapted(turns), self.tool_support.syntax
        if not tools or not self.tool_support.prints_tools:
            if tools:
                turns = with_instruction(turns, [tool.model_dump() for tool in tools], syntax)
            return render_all(turns, partial(self._render, variables=variables), syntax)
        errors = []
        for spelling in _tool_spellings(tools):
            with_tools = variables | tool_variables(self._template, spelling)
            try:
                return render_all(turns, partial(self._render, variables=with_tools), syntax)
            except TemplateRefusalError as error:
                errors.append(error)
        raise errors[0]

    def write(self, request: ChatRequest) -> Chat:
        callable_tools, variables = _callable_tools(request), self._variables_of(request)
        turns = [_template_turn(message, self._template.part_separator) for message in request.messages]
        continued = turns[-1]["content"] if continues(turns) else ""
        with time_limit():
            # A model that sees tools calls them, so with a tool_choice of none they are left out.
            prompt = self._prompt(turns, request.tools if callable_tools else [], variables)

        inline = (request.reasoning_format or self._reasoning_format) == "none"
        reasoning = Reasoning.after(prompt, continued, self.marks, inline=inline)
        if not callable_tools:
            return Chat(prompt, reasoning, None, must_call=False)
        # A model that knows the format only from our instruction tends to repeat its call, so by default it
        # may make only one.
        own_format = self.tool_support.form
        wanted = bool(own_format) if request.parallel_tool_calls is None else request.parallel_tool_calls
        parallel = wanted and not isinstance(request.tool_choice, NamedTool)
        form = (own_format or Hermes)(callable_tools, parallel, reasoning.marks.framing_pattern())
        if form.syntax.ends_reasoning:
            reasoning = replace(reasoning, call_opening=form.syntax.triggers[0])
        return Chat(prompt, reasoning, form, must_call=request.tool_choice != "auto")
