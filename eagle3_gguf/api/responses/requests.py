"""Reads a request to OpenAI's Responses API, and turns it into a chat request."""

from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, model_validator

from eagle3_gguf.api.openai.requests import (
    MAX_MESSAGES,
    MEDIA_REFUSAL,
    BoundedList,
    ChatRequest,
    Object,
    RequestError,
    RequestModel,
)
from eagle3_gguf.api.responses.tools import (
    CUSTOM_INPUT,
    OfferedTool,
    ToolOrNamespace,
    ToolSelection,
    function_name,
    offered_tools,
)
from eagle3_gguf.api.translation import (
    MEDIA_NOTE,
    TranslatedRequest,
    TypedPart,
    text_parts,
    tool_call,
)

_STATELESS = "This server stores nothing, so {} is not supported. Send the whole conversation as input."


class ItemPart(RequestModel):
    """A part of an item's content."""

    type: Literal[
        "input_text", "output_text", "reasoning_text", "summary_text", "text", "refusal",
        "encrypted_content", "input_image", "input_file", "input_audio",
    ]  # fmt: skip
    text: str = ""
    refusal: str = ""
    encrypted_content: str = ""  # Codex puts a subagent's task here, just as our model wrote it.

    def as_text(self, *, in_result: bool) -> str:
        if self.type.endswith(("text", "refusal", "content")):
            return self.text or self.refusal or self.encrypted_content
        if not in_result:
            raise RequestError(MEDIA_REFUSAL, "input")
        return MEDIA_NOTE


def _texts(content: str | list[ItemPart], *, in_result: bool = False) -> list[str]:
    return [content] if isinstance(content, str) else [part.as_text(in_result=in_result) for part in content]


class ReasoningOptions(RequestModel):
    effort: str | None = None


class InputItem(TypedPart):
    """A message, some reasoning, a call, a call's result, more tools, or a new reasoning effort."""

    NEEDS: ClassVar = {
        "message": ("role", "content"),
        "agent_message": ("content",),
        "reasoning": (),
        "function_call": ("call_id", "name"),
        "custom_tool_call": ("call_id", "name"),
        "function_call_output": ("output",),  # Its call_id may be missing.
        "custom_tool_call_output": ("call_id", "output"),
        "additional_tools": ("tools",),
        "configuration_update": (),
    }

    type: str = "message"
    role: Literal["user", "assistant", "system", "developer"] = "assistant"
    content: str | BoundedList[ItemPart] = ""
    summary: BoundedList[ItemPart] = []
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    arguments: str = "{}"
    input: str = ""
    output: str | BoundedList[ItemPart] = ""
    tools: BoundedList[ToolOrNamespace] = []
    reasoning: ReasoningOptions = ReasoningOptions()

    @model_validator(mode="before")
    @classmethod
    def _refuse_other_types(cls, data: Any) -> Any:
        kind = str(data.get("type") or "message") if isinstance(data, dict) else "message"
        if kind == "item_reference":
            raise ValueError(_STATELESS.format(kind))
        if kind not in cls.NEEDS:
            raise ValueError(f"Items of the type {kind[:64]} are not supported. Send them as messages.")
        return data

    def add_to(self, messages: list[Object]) -> None:
        """Adds the item to a chat. Reasoning, text and calls that follow each other make one message."""
        if self.type.endswith("_output"):
            text = "\n".join(_texts(self.output, in_result=True))
            source = {"tool_call_id": self.call_id} if self.call_id else {"name": self.name or None}
            messages.append({"role": "tool", "content": text, **source})
        elif self.type == "agent_message":  # Another agent wrote it, so it is not an assistant's turn.
            messages.append({"role": "user", "content": text_parts(_texts(self.content))})
        elif self.type == "message" and self.role != "assistant":
            messages.append({"role": self.role, "content": text_parts(_texts(self.content))})
        elif self.type == "message":
            _answer_in(messages)["content"] += text_parts(_texts(self.content))
        elif self.type.endswith("_call"):
            arguments = self.arguments if self.type == "function_call" else {CUSTOM_INPUT: self.input}
            call = tool_call(self.call_id, function_name(self.namespace, self.name), arguments)
            _answer_in(messages)["tool_calls"].append(call)
        elif thought := "\n".join(_texts(self.content or self.summary)):
            answer = _answer_in(messages)
            answer["reasoning_content"] = answer.get("reasoning_content", "") + thought


def _answer_in(messages: list[Object]) -> Object:
    """Returns the assistant's message at the end of the chat, after adding one if there is none."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": [], "tool_calls": []})
    return messages[-1]


class TextOptions(RequestModel):
    format: Object | None = None


class ResponsesRequest(TranslatedRequest):
    input: str | Annotated[BoundedList[InputItem], Field(max_length=4 * MAX_MESSAGES)] = Field(
        examples=["Hi"]
    )
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=0)
    temperature: float | None = None
    top_p: float | None = None
    tools: BoundedList[ToolOrNamespace] = []
    tool_choice: Literal["none", "auto", "required"] | ToolSelection = "auto"
    parallel_tool_calls: bool | None = None
    reasoning: ReasoningOptions = ReasoningOptions()
    text: TextOptions = TextOptions()
    metadata: dict[str, str] = {}

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported_fields(cls, data: Any) -> Any:
        if isinstance(data, dict):
            for name in ("previous_response_id", "conversation", "prompt"):
                if data.get(name):
                    raise ValueError(_STATELESS.format(name))
            for name in ("background", "top_logprobs"):
                if data.get(name):
                    raise ValueError(f"{name} is not supported on this route. Leave it out.")
        return data

    @property
    def _items(self) -> list[InputItem]:
        return [] if isinstance(self.input, str) else self.input

    @cached_property
    def offered(self) -> dict[str, OfferedTool]:
        """The tools, by name. One that an item adds replaces an earlier one of the same name."""
        offered = offered_tools(self.tools)
        for item in self._items:
            offered |= offered_tools(item.tools)
        return offered

    def _messages(self) -> list[Object]:
        messages: list[Object] = (
            [{"role": "system", "content": self.instructions}] if self.instructions else []
        )
        if isinstance(self.input, str):
            return [*messages, {"role": "user", "content": self.input}]
        for item in self.input:
            item.add_to(messages)
        if not messages:
            raise RequestError("input has no message. Give it one.", "input")
        return messages

    def _tool_fields(self) -> Object:
        names, given = list(self.offered), self.tool_choice
        choice: str | Object
        if isinstance(given, str):
            choice = given
        elif given.type == "allowed_tools":
            allowed = {function_name(each.namespace, each.name) for each in given.tools}
            names = [name for name in names if name in allowed or self.offered[name].namespace in allowed]
            choice = given.mode
        elif given.type in ("function", "custom"):
            choice = {"function": {"name": function_name(given.namespace, given.name)}}
        else:
            raise RequestError(
                f"Tools of the type {given.type[:64]} are not supported. Choose a function.", "tool_choice"
            )
        return {"tools": [self.offered[name].as_function() for name in names], "tool_choice": choice}

    def as_chat(self) -> ChatRequest:
        efforts = [self.reasoning.effort, *(item.reasoning.effort for item in self._items)]
        return self._as_chat(
            messages=self._messages(),
            max_completion_tokens=self.max_output_tokens,
            parallel_tool_calls=self.parallel_tool_calls,
            temperature=self.temperature,
            top_p=self.top_p,
            reasoning_effort=next(filter(None, reversed(efforts)), None),
            response_format=self.text.format,
            **self._tool_fields(),
        )
