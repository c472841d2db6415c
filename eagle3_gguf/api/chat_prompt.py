"""Turns a chat request into a prompt, and says how its answer will be written."""

import json
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from eagle3_gguf.api.openai.requests import Call, ChatRequest, Message, NamedTool, RequestError, ToolCall
from eagle3_gguf.llama.chat_template import ChatTemplate, continues
from eagle3_gguf.text.reasoning import Reasoning, reasoning_tags_of
from eagle3_gguf.text.tools.call_format import ToolCallFormat
from eagle3_gguf.text.tools.detection import Turn, detect_format, spell_out
from eagle3_gguf.text.tools.hermes import Hermes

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
    if calls := message.tool_calls or (message.function_call and [ToolCall(function=message.function_call)]):
        turn["tool_calls"] = [
            call.model_dump(exclude_none=True) | {"function": _template_call(call.function)} for call in calls
        ]
    return {"role": _ROLES.get(message.role, message.role), "content": text} | turn


def _callable_tools(request: ChatRequest) -> dict[str, dict[str, Any]]:
    """Returns the parameters' schema, by name, of each tool that `tool_choice` lets the model call."""
    tools: dict[str, dict[str, Any]] = {}
    for tool in request.tools:
        name, parameters = tool.function.name, tool.function.parameters
        if name in tools:
            raise RequestError(f"The tool {name} is given twice. Rename or drop one.", "tools")
        if parameters.get("type", "object") != "object":
            raise RequestError(f"The parameters of {name} have another type than object. Use that.", "tools")
        tools[name] = {"type": "object"} | (parameters or {"properties": {}})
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
        self.marks = reasoning_tags_of(template.source)

    @cached_property
    def _template_format(self) -> type[ToolCallFormat] | None:
        return detect_format(self._template)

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

    def write(self, request: ChatRequest) -> Chat:
        callable_tools, variables = _callable_tools(request), self._variables_of(request)
        turns = [_template_turn(message, self._template.part_separator) for message in request.messages]
        tools = [tool.model_dump() for tool in request.tools]
        continued = turns[-1]["content"] if continues(turns) else ""
        if tools or any("tool_calls" in turn or turn["role"] == "tool" for turn in turns):
            if self._template_format is None:
                turns = spell_out(turns, tools if callable_tools else [])
            elif tools:
                variables["tools"] = tools
        prompt = self._template.render(turns, variables)

        inline = (request.reasoning_format or self._reasoning_format) == "none"
        reasoning = Reasoning.after(prompt, continued, self.marks, inline=inline)
        if not callable_tools:
            return Chat(prompt, reasoning, None, must_call=False)
        # A model that knows the format only from our instruction tends to repeat its call, so it gets one.
        wanted = (
            bool(self._template_format)
            if request.parallel_tool_calls is None
            else request.parallel_tool_calls
        )
        parallel = wanted and not isinstance(request.tool_choice, NamedTool)
        form = (self._template_format or Hermes)(callable_tools, parallel)
        reasoning = replace(reasoning, call_opening=form.ends_reasoning)
        return Chat(prompt, reasoning, form, must_call=request.tool_choice != "auto")
