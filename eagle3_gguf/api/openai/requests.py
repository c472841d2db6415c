"""The requests that a client may send: OpenAI's fields and llama-server's. Unknown fields are ignored.

The docstring of a model here is also its description in the server's `/openapi.json`.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    StrictBool,
    StrictInt,
    StrictStr,
    field_validator,
    model_validator,
)

from eagle3_convert.errors import Eagle3Error

MAX_CHOICES = 16  # This limit is for all of a request's prompts together.
MAX_MESSAGES = 4096
MAX_TOOLS = 128
MAX_LOGPROBS = 20
MAX_BIASES = 4096
MAX_BUDGET_MESSAGE = 4096  # characters
MEDIA_REFUSAL = "Images, audio, video and files are not supported. Send text only."

_Item = TypeVar("_Item")
# Validation stops at the first wrong item, or millions of them would each get an error.
BoundedList = Annotated[list[_Item], Field(fail_fast=True)]
Object = dict[str, Any]
Bias = StrictBool | Annotated[float, Field(allow_inf_nan=False)]


class RequestError(Eagle3Error):
    """A request is not valid. `param` names the field at fault, if there is one."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


def explain(errors: Iterable[Mapping[str, Any]]) -> RequestError:
    """Turns pydantic's errors into one.

    Our own validators' errors come first. Otherwise the deepest is chosen, since it comes from the member of
    a union that came closest to matching.
    """
    error = max(errors, key=lambda each: (each["type"] == "value_error", len(each["loc"])))
    types = ("str", "int", "float", "bool", "body", *_UNION_MEMBERS)
    path = [str(part) for part in error["loc"] if part not in types and not {"[", "-"} & set(str(part))]
    param, problem = ".".join(path)[:200] or None, error["msg"].removeprefix("Value error, ")
    if error["type"] == "value_error":
        return RequestError(problem, param)
    return RequestError(f"{param or 'The body'} is not valid. {problem}.", param)


class RequestModel(BaseModel):
    """The base of every part of a request. A field that is null counts as left out."""

    model_config = ConfigDict(extra="ignore")

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, data: Any) -> Any:
        return (
            {key: value for key, value in data.items() if value is not None}
            if isinstance(data, dict)
            else data
        )


class Part(RequestModel):
    """One part of a message whose content is a list."""

    type: Literal["text", "refusal"]
    text: str = ""
    refusal: str = ""

    @model_validator(mode="before")
    @classmethod
    def _refuse_media(cls, data: Any) -> Any:
        kind = str(data.get("type")) if isinstance(data, dict) else ""
        if any(word in kind for word in ("image", "audio", "video", "file")):
            raise ValueError(MEDIA_REFUSAL)
        return data


class Call(RequestModel):
    """The function and the arguments of an earlier tool call."""

    name: str
    arguments: str | Object = "{}"


class ToolCall(RequestModel):
    id: str | None = None
    type: Literal["function"] = "function"
    function: Call


class Message(RequestModel):
    role: Annotated[str, Field(pattern=r"^[\w-]{1,32}$", examples=["user"])]
    content: str | BoundedList[Part] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: BoundedList[ToolCall] = []
    tool_call_id: str | None = None
    function_call: Call | None = None

    @model_validator(mode="after")
    def _require_content(self) -> "Message":
        if self.content is None and self.role not in ("assistant", "tool", "function"):
            raise ValueError(f"A message from {self.role} has no content. Give it some text.")
        return self

    @property
    def texts(self) -> list[str]:
        """The text of each part of the content."""
        content = self.content or ""
        return [content] if isinstance(content, str) else [part.text for part in content]


class Function(RequestModel):
    """A function that the model may call, with a JSON schema for its parameters."""

    name: Annotated[str, Field(pattern=r"^[\w.:/-]{1,128}$")]
    description: str = ""
    parameters: Object = {"type": "object", "properties": {}}


class Tool(RequestModel):
    type: Literal["function"] = "function"
    function: Function
    _sent: Object | None = None

    @model_validator(mode="wrap")
    @classmethod
    def _keep_as_sent(cls, data: Any, validate: Callable[[Any], "Tool"]) -> "Tool":
        tool = validate(data)
        if isinstance(data, dict) and isinstance(data["function"], dict):
            tool._sent = data if data.get("type") else {"type": "function", "function": data["function"]}
        return tool

    def as_sent(self) -> Object:
        """Returns the tool with the client's own fields in their order, which a chat template may print."""
        return self._sent or self.model_dump()


class NamedFunction(RequestModel):
    name: str


class NamedTool(RequestModel):
    """A `tool_choice` that forces a call to one function."""

    type: Literal["function"] = "function"
    function: NamedFunction


class NamedSchema(RequestModel):
    """The `json_schema` of a `response_format`, which holds the schema itself under `schema`."""

    body: Object = Field({}, alias="schema")

    @model_validator(mode="before")
    @classmethod
    def _refuse_bare_schema(cls, data: Any) -> Any:
        if isinstance(data, dict) and "schema" not in data and {"type", "properties"} & data.keys():
            raise ValueError("response_format.json_schema is itself a schema. Put that under its key schema.")
        return data


class ResponseFormat(RequestModel):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None
    body: Object = Field(default={}, alias="schema")


class Prediction(RequestModel):
    """Text that the answer is expected to repeat. It can speed an answer up, and never changes it."""

    type: Literal["content"] = "content"
    content: str | BoundedList[Part]

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)


class StreamOptions(RequestModel):
    include_usage: bool = False


# pydantic puts these class names in an error's path, where they would mean nothing to a client.
_UNION_MEMBERS = ("NamedTool", "NamedFunction")


class GenerationRequest(RequestModel):
    """The fields that chat and completion requests share. One that is left out takes the server's default."""

    model: str | None = Field(
        None, description="The model's name. A server with only one model takes any name."
    )
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    n_predict: int | None = None
    stop: str | BoundedList[str] | None = None
    seed: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    typical_p: float | None = None
    repeat_penalty: float | None = None
    repeat_last_n: int | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    mirostat: int | None = None
    mirostat_tau: float | None = None
    mirostat_eta: float | None = None
    logit_bias: (
        Annotated[dict[str, Bias], Field(max_length=MAX_BIASES)]
        | Annotated[BoundedList[tuple[StrictInt | str, Bias]], Field(max_length=MAX_BIASES)]
    ) = {}
    ignore_eos: bool = False
    response_format: ResponseFormat = ResponseFormat()
    json_schema: Object | None = None
    grammar: str = Field("", description="A GBNF grammar that the answer must follow.")
    cache_prompt: bool = True
    timings_per_token: bool = False
    mark_drafts: bool = Field(
        False, description="Stream drafted text in chunks of its own, with drafted: true."
    )
    prediction: Prediction | None = None
    top_n_sigma: float | None = None
    xtc_probability: float | None = None
    xtc_threshold: float | None = None
    dry_multiplier: float | None = None
    dry_base: float | None = Field(None, description="Below 1, it takes the server's default.")
    dry_allowed_length: int | None = None
    dry_penalty_last_n: int | None = None
    dry_sequence_breakers: BoundedList[str] | None = None

    @field_validator("dry_base")
    @classmethod
    def _low_base_is_absent(cls, base: float | None) -> float | None:
        return None if base is None or base < 1 else base

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported_fields(cls, data: Any) -> Any:
        if isinstance(data, dict):
            if data.get("functions"):
                raise ValueError("functions is not supported. Send them as tools, with tool_choice.")
            if used := [name for name in ("dynatemp_range", "lora", "suffix") if data.get(name)]:
                raise ValueError(f"{used[0]} is not supported. Leave it out.")
        return data


class ChatRequest(GenerationRequest):
    messages: BoundedList[Message] = Field(
        min_length=1, max_length=MAX_MESSAGES, examples=[[{"role": "user", "content": "Hi"}]]
    )
    tools: BoundedList[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool | None = None
    logprobs: bool = False
    top_logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    chat_template_kwargs: Object = {}
    reasoning_effort: str | None = None
    reasoning_format: Literal["auto", "deepseek", "none"] | None = None
    reasoning_budget_tokens: int | None = Field(
        None, ge=-1, description="The most tokens of reasoning. -1 takes the server's default."
    )
    thinking_budget_tokens: int | None = Field(
        None, ge=-1, description="The same as reasoning_budget_tokens."
    )
    reasoning_budget_message: str | None = Field(
        None,
        max_length=MAX_BUDGET_MESSAGE,
        description="Text to end the reasoning with, once its budget is spent.",
    )


class CompletionRequest(GenerationRequest):
    prompt: (
        StrictStr
        | BoundedList[StrictInt]
        | Annotated[BoundedList[StrictStr | BoundedList[StrictInt]], Field(max_length=MAX_CHOICES)]
    )
    logprobs: StrictBool | Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] | None = None
    echo: bool = False
    best_of: int = 1
