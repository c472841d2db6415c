"""The requests to Ollama's `/api/chat`, `/api/generate` and `/api/show`."""

import logging
import re
from functools import cache
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, ConfigDict, Field, StrictBool, model_validator

from eagle3_gguf.api.openai.requests import (
    MAX_MESSAGES,
    MAX_TOOLS,
    MEDIA_REFUSAL,
    BoundedList,
    ChatRequest,
    Object,
    RequestModel,
    ToolCall,
)
from eagle3_gguf.api.translation import validated

# In Ollama these options reload the model. Here the server's flags decide, so each is given with its flag.
_LOAD_OPTIONS = {"num_ctx": "-c", "num_batch": "-ub", "num_gpu": "-ngl", "num_thread": "-t"}
_SAMPLING_OPTIONS = (
    "seed",
    "stop",
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "typical_p",
    "repeat_penalty",
    "repeat_last_n",
    "frequency_penalty",
    "presence_penalty",
    "mirostat",
    "mirostat_tau",
    "mirostat_eta",
)
_REFUSALS = {
    "images": MEDIA_REFUSAL,
    "template": "A request cannot supply a template. Send the whole prompt with raw.",
    "context": "context is not supported. Send the earlier messages to /api/chat.",
    "logprobs": "logprobs is not supported on this route. Use /v1/chat/completions.",
}

logger = logging.getLogger(__name__)


@cache
def _log_ignored(option: str) -> None:
    logger.warning("A request's %s is ignored. The server's %s sets it.", option, _LOAD_OPTIONS[option])


class _TextOnly(RequestModel):
    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported_fields(cls, data: Any) -> Any:
        for name, refusal in _REFUSALS.items():
            if isinstance(data, dict) and data.get(name):
                raise ValueError(refusal)
        return data


class OllamaOptions(RequestModel):
    """Ollama's options. The sampling options are checked like the fields of a chat request."""

    model_config = ConfigDict(extra="allow")

    num_predict: int = Field(default=-1, description="Below 1, it takes the server's default.")


class OllamaRequest(_TextOnly):
    """The fields that `/api/chat` and `/api/generate` share."""

    model: str = ""
    stream: bool = True
    options: OllamaOptions = OllamaOptions()
    format: Literal["", "json"] | Object = ""
    think: StrictBool | Annotated[str, Field(pattern=r"^[a-z]{1,16}$")] | None = None
    keep_alive: float | str = Field("", description="0 unloads the model. Other values are ignored.")

    @property
    def unloads(self) -> bool:
        """Whether `keep_alive` is zero, as a number or as a duration such as "0s"."""
        return re.fullmatch(r"0+(\.0*)?[a-z]*", str(self.keep_alive)) is not None

    def generation_fields(self) -> Object:
        """Returns the fields of a `GenerationRequest` that mean the same."""
        options = self.options.model_extra or {}
        for name in options.keys() & _LOAD_OPTIONS:
            _log_ignored(name)
        fields = {name: options.get(name) for name in _SAMPLING_OPTIONS} | {"stream": self.stream}
        if self.options.num_predict > 0:
            fields["max_tokens"] = self.options.num_predict
        if self.format != "":
            schema = {} if self.format == "json" else self.format
            fields["response_format"] = {"type": "json_object", "schema": schema}
        return fields

    def _as_chat(self, **fields: object) -> ChatRequest:
        if self.think is not None:
            fields["chat_template_kwargs"] = {"enable_thinking": bool(self.think)}
        if isinstance(self.think, str):
            fields["reasoning_effort"] = self.think
        return validated(ChatRequest, self.generation_fields() | fields)


class OllamaMessage(_TextOnly):
    role: str = Field(examples=["user"])
    content: str = ""
    thinking: str = ""
    tool_calls: BoundedList[ToolCall] = []
    tool_name: str = ""
    tool_call_id: str = ""

    def as_chat(self) -> Object:
        return {
            "role": self.role.lower(),
            "content": self.content,
            "reasoning_content": self.thinking or None,
            "tool_calls": self.tool_calls,
            "name": self.tool_name or None,
            "tool_call_id": self.tool_call_id or None,
        }


class OllamaChatRequest(OllamaRequest):
    messages: BoundedList[OllamaMessage] = Field([], max_length=MAX_MESSAGES)
    tools: BoundedList[Object] = Field([], max_length=MAX_TOOLS)

    def as_chat(self) -> ChatRequest:
        return self._as_chat(messages=[message.as_chat() for message in self.messages], tools=self.tools)


class OllamaGenerateRequest(OllamaRequest):
    prompt: str = ""
    system: str = ""
    suffix: str = Field("", description="The text after the gap, for fill-in-the-middle.")
    raw: bool = Field(False, description="Continue the prompt as it is, with no chat template.")

    @model_validator(mode="after")
    def _refuse_raw_system(self) -> "OllamaGenerateRequest":
        if self.raw and self.system:
            raise ValueError("system needs the chat template, which raw turns off. Drop one of them.")
        return self

    def as_chat(self) -> ChatRequest:
        turns = {"system": self.system, "user": self.prompt}
        return self._as_chat(
            messages=[{"role": role, "content": text} for role, text in turns.items() if text]
        )


class ShowRequest(RequestModel):
    model: str = Field("", validation_alias=AliasChoices("model", "name"))
