"""Reads a request to Anthropic's Messages API, and turns it into a chat request."""

import re
from typing import ClassVar, Literal

from pydantic import Field

from eagle3_gguf.api.openai.requests import (
    MAX_MESSAGES,
    MEDIA_REFUSAL,
    BoundedList,
    ChatRequest,
    Object,
    RequestError,
    RequestModel,
)
from eagle3_gguf.api.translation import (
    MEDIA_NOTE,
    TranslatedRequest,
    TypedPart,
    function_tool,
    log_left_out,
    text_parts,
    tool_call,
    validated,
)

# Claude Code starts its system prompt with this stamp, which varies and so would defeat the prompt cache.
_BILLING_STAMP = re.compile(r"\Ax-anthropic-billing-header:(?: \w+=[^;\n]*;)*\s*")
_TOOL_CHANGES = ("tool_addition", "tool_removal")


class ClientTool(TypedPart):
    """A tool. Only the type `custom` has a schema, so the others are left out."""

    NEEDS: ClassVar = {"custom": ("name", "input_schema")}

    type: str = Field("custom", max_length=64)
    name: str = ""
    description: str = ""
    input_schema: Object = {}


class ChangedTool(TypedPart):
    """The tool that a system message adds or removes. It is either named or defined."""

    NEEDS: ClassVar = {"tool_reference": ("name",), "tool_definition": ("definition",)}

    name: str = ""
    definition: ClientTool | None = None

    @property
    def tool_name(self) -> str:
        return self.definition.name if self.definition else self.name


class ResultBlock(TypedPart):
    """A block of text, or of anything else that a tool's result may hold."""

    NEEDS: ClassVar = {"text": ("text",), "tool_reference": ("tool_name",)}

    text: str = ""
    tool_name: str = ""
    source: str | Object = ""
    title: str = ""
    content: str | Object | BoundedList[Object] = ""

    def as_text(self, *, in_result: bool = False) -> str:
        if self.type == "text":
            return self.text
        if self.type == "tool_reference":
            return f"The tool {self.tool_name} is now available."
        if self.type == "search_result" and isinstance(self.content, list):
            return "\n".join(
                [self.title, str(self.source), *(str(each.get("text")) for each in self.content)]
            )
        if self.type == "document" and isinstance(self.source, dict) and self.source.get("type") == "text":
            return f"{self.title}\n{self.source.get('data', '')}".lstrip("\n")
        if self.type not in ("image", "document"):
            raise RequestError(f"Blocks of the type {self.type[:64]} are not supported. Send text instead.")
        if not in_result:
            raise RequestError(MEDIA_REFUSAL, "messages")
        return MEDIA_NOTE


class ContentBlock(ResultBlock):
    """A block of a message."""

    NEEDS: ClassVar = ResultBlock.NEEDS | {
        "tool_use": ("id", "name"),
        "tool_result": ("tool_use_id",),
        "tool_addition": ("tool",),
        "tool_removal": ("tool",),
    }

    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Object = {}
    tool_use_id: str = ""
    is_error: bool = False
    tool: ChangedTool | None = None

    def as_tool_message(self) -> Object:
        if isinstance(self.content, str):
            text = self.content
        else:
            parts = self.content if isinstance(self.content, list) else [self.content]
            text = "\n".join(validated(ResultBlock, part).as_text(in_result=True) for part in parts)
        content = f"Error: {text}" if self.is_error else text
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": content}


class Turn(RequestModel):
    role: Literal["user", "assistant", "system"]
    content: str | BoundedList[ContentBlock]

    def as_messages(self) -> list[Object]:
        """Returns a message for each tool's result, and then one with the rest of the turn."""
        if isinstance(self.content, str):
            return [{"role": self.role, "content": self.content}]
        results, calls, thoughts, texts = [], [], [], []
        for block in self.content:
            if block.type == "tool_result":
                results.append(block.as_tool_message())
            elif block.type == "tool_use":
                calls.append(tool_call(block.id, block.name, block.input))
            elif block.type in ("thinking", "redacted_thinking"):
                thoughts.append(block.thinking)
            elif block.type not in _TOOL_CHANGES:
                texts.append(block.as_text())
        rest: Object = {"role": self.role, "content": text_parts(texts), "tool_calls": calls}
        rest["reasoning_content"] = "".join(thoughts) or None
        may_be_empty = not results and self.role != "system"
        return [*results, rest] if may_be_empty or any(texts) or calls else results


class ToolUseChoice(TypedPart):
    NEEDS: ClassVar = {"tool": ("name",)}

    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None

    def as_chat_choice(self) -> str | Object:
        if self.type == "tool":
            return {"function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class Thinking(RequestModel):
    """Types other than `enabled` and `disabled` leave the choice to the server and the chat template."""

    type: str = "adaptive"
    budget_tokens: int | None = Field(default=None, ge=0)


class OutputConfig(RequestModel):
    effort: str | None = None
    format: Object | None = None


class MessagesRequest(TranslatedRequest):
    messages: BoundedList[Turn] = Field(
        min_length=1, max_length=MAX_MESSAGES, examples=[[{"role": "user", "content": "Hi"}]]
    )
    system: str | BoundedList[ResultBlock] = ""
    max_tokens: int | None = Field(None, ge=0)
    stop_sequences: BoundedList[str] | None = None
    tools: BoundedList[ClientTool] = []
    tool_choice: ToolUseChoice = ToolUseChoice()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    output_format: Object | None = None  # This is the older place of `output_config.format`.
    chat_template_kwargs: Object = {}

    def _offered(self) -> list[ClientTool]:
        """Returns the tools that the model can call, after the changes that system messages have made."""
        defined, is_removed = {}, {}
        for turn in self.messages:
            for block in () if isinstance(turn.content, str) else turn.content:
                if block.tool and block.type in _TOOL_CHANGES:
                    is_removed[block.tool.tool_name] = block.type == "tool_removal"
                    if new := block.tool.definition:
                        defined[new.name] = new
        tools = [*(tool for tool in self.tools if tool.name not in defined), *defined.values()]
        for kind in {tool.type for tool in tools} - {"custom"}:
            log_left_out(kind)
        return [tool for tool in tools if tool.type == "custom" and not is_removed.get(tool.name)]

    def as_chat(self) -> ChatRequest:
        texts = [self.system] if isinstance(self.system, str) else [each.as_text() for each in self.system]
        system = text_parts([_BILLING_STAMP.sub("", text) for text in texts])
        messages = [{"role": "system", "content": system}] if system else []
        serial, mode = self.tool_choice.disable_parallel_tool_use, self.thinking.type
        switch = {"enable_thinking": True} if mode == "enabled" else {}
        return self._as_chat(
            messages=messages + [message for turn in self.messages for message in turn.as_messages()],
            max_tokens=self.max_tokens,
            stop=self.stop_sequences,
            tools=[function_tool(tool.name, tool.description, tool.input_schema) for tool in self._offered()],
            tool_choice=self.tool_choice.as_chat_choice(),
            parallel_tool_calls=None if serial is None else not serial,
            response_format=self.output_config.format or self.output_format,
            reasoning_effort="none" if mode == "disabled" else self.output_config.effort,
            thinking_budget_tokens=self.thinking.budget_tokens,
            chat_template_kwargs=switch | self.chat_template_kwargs,
        )
