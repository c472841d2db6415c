"""Turns the tools of the Responses API into plain functions, which are all that a chat template knows."""

from collections.abc import Iterable
from typing import ClassVar, Literal, NamedTuple

from pydantic import ConfigDict, Field

from eagle3_gguf.api.openai.requests import BoundedList, Object, RequestError, RequestModel
from eagle3_gguf.api.translation import TypedPart, function_tool, log_left_out

# A custom tool takes free text. The model sees it as a function with this one parameter.
CUSTOM_INPUT = "input"
_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {CUSTOM_INPUT: {"type": "string", "description": "The tool's whole input, as plain text."}},
    "required": [CUSTOM_INPUT],
}


class InputFormat(RequestModel):
    """The grammar of a custom tool's input. The model is shown it, but is not held to it."""

    type: str = "text"
    syntax: str = ""
    definition: str = ""


class SingleTool(TypedPart):
    """A tool. Types other than `function`, `custom` and `namespace` are left out."""

    model_config = ConfigDict(extra="allow")  # A response repeats its request's tools.

    NEEDS: ClassVar = dict.fromkeys(("function", "custom", "namespace"), ("name",))

    type: str = Field(max_length=64)
    name: str = ""
    description: str = ""
    parameters: Object | None = None
    format: InputFormat = InputFormat()


class ToolOrNamespace(SingleTool):
    tools: BoundedList[SingleTool] = []


class ToolName(RequestModel):
    type: str
    name: str = ""
    namespace: str = ""


class ToolSelection(ToolName):
    """A `tool_choice` that forces one tool, or that has the type `allowed_tools` and lists some."""

    mode: Literal["auto", "required"] = "auto"
    tools: BoundedList[ToolName] = []


def function_name(namespace: str, name: str) -> str:
    """Returns the name under which the model sees a tool."""
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


class OfferedTool(NamedTuple):
    """A tool that the model is offered, with its namespace's name, which may be empty."""

    namespace: str
    tool: SingleTool
    introduction: str = ""  # A namespace's description is shown once, with its first tool.

    def as_function(self) -> Object:
        tool, texts = self.tool, [self.introduction, self.tool.description]
        if tool.format.definition:
            texts.append(f"The input must fit this {tool.format.syntax} grammar:\n{tool.format.definition}")
        parameters = _CUSTOM_PARAMETERS if tool.type == "custom" else tool.parameters
        name = function_name(self.namespace, tool.name)
        return function_tool(name, "\n\n".join(filter(None, texts)), parameters)


def offered_tools(given: Iterable[ToolOrNamespace]) -> dict[str, OfferedTool]:
    """Returns the tools that the model can call, by the names under which it sees them."""
    offered: dict[str, OfferedTool] = {}
    for entry in given:
        if entry.type == "namespace":
            members = [
                OfferedTool(entry.name, tool, "" if number else entry.description)
                for number, tool in enumerate(entry.tools)
            ]
        else:
            members = [OfferedTool("", entry)]
        for member in members:
            name = function_name(member.namespace, member.tool.name)
            if member.tool.type not in ("function", "custom"):
                log_left_out(member.tool.type)
            elif offered.setdefault(name, member) != member:
                raise RequestError(f"Two tools are named {name[:128]}. Rename or drop one.", "tools")
    return offered
