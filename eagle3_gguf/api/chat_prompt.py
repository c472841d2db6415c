"""Turns a chat request into a prompt, and says how its answer will be written."""

import json
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from eagle3_gguf.api.openai.requests import Call, ChatRequest, Message, NamedTool, RequestError, ToolCall
from eagle3_gguf.text.reasoning import Reasoning, reasoning_tags_of
from eagle3_gguf.text.template import ChatTemplate, continues
from eagle3_gguf.text.tools.call_format import OPENING, ToolCallFormat
from eagle3_gguf.text.tools.detection import Turn, detect_format, spell_out
from eagle3_gguf.text.tools.hermes import Hermes
from eagle3_gguf.text.tools.qwen_xml import QwenXml

_ROLES = {"developer": "system", "function": "tool"}


@dataclass(frozen=True)
class Chat:
    prompt: str
    reasoning: Reasoning
    form: ToolCallFormat | None  # None if no tool may be called
    must_call: bool


def _function(call: Call) -> dict[str, Any]:
    """Templates expect the arguments as an object."""
    arguments = call.arguments or "{}"
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    return {"name": call.name, "arguments": arguments}


def _turn(message: Message, separator: str) -> Turn:
    content = message.content or ""
    text = (
        content if isinstance(content, str) else separator.join(part.text or part.refusal for part in content)
    )
    turn = message.model_dump(include={"name", "reasoning_content", "tool_call_id"}, exclude_none=True)
    if calls := message.tool_calls or (message.function_call and [ToolCall(function=message.function_call)]):
        turn["tool_calls"] = [
            call.model_dump(exclude_none=True) | {"function": _function(call.function)} for call in calls
        ]
    return {"role": _ROLES.get(message.role, message.role), "content": text} | turn


def _callable(request: ChatRequest) -> dict[str, dict[str, Any]]:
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
    def __init__(self, template: ChatTemplate, variables: dict[str, Any], reasoning_format: str) -> None:
        self._template, self._variables, self._reasoning_format = template, variables, reasoning_format
        self.marks = reasoning_tags_of(template.source)

    @cached_property
    def _own_form(self) -> type[ToolCallFormat] | None:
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
        callable_tools, variables = _callable(request), self._variables_of(request)
        turns = [_turn(message, self._template.part_separator) for message in request.messages]
        tools = [tool.model_dump() for tool in request.tools]
        continued = turns[-1]["content"] if continues(turns) else ""
        if tools or any("tool_calls" in turn or turn["role"] == "tool" for turn in turns):
            if self._own_form is None:
                turns = spell_out(turns, tools if callable_tools else [])
            elif tools:
                variables["tools"] = tools
        prompt = self._template.render(turns, variables)

        inline = (request.reasoning_format or self._reasoning_format) == "none"
        reasoning = Reasoning.after(prompt, continued, self.marks, inline=inline)
        if not callable_tools:
            return Chat(prompt, reasoning, None, must_call=False)
        # A model that was only told of the form tends to repeat its call.
        wanted = bool(self._own_form) if request.parallel_tool_calls is None else request.parallel_tool_calls
        parallel = wanted and not isinstance(request.tool_choice, NamedTool)
        form = (self._own_form or Hermes)(callable_tools, parallel)
        if isinstance(form, QwenXml):
            reasoning = replace(reasoning, call_opening=OPENING)
        return Chat(prompt, reasoning, form, must_call=request.tool_choice != "auto")
