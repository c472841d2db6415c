"""The requests to llama-server's own routes: `/completion`, `/infill`, `/tokenize` and `/detokenize`."""

from typing import Any

from pydantic import AliasChoices, Field, StrictInt, StrictStr, model_validator

from eagle3_gguf.api.openai.requests import (
    MAX_CHOICES,
    MAX_LOGPROBS,
    BoundedList,
    GenerationRequest,
    RequestModel,
)

MAX_CHUNKS = 1024
_MAX_INDENT = 1024
_MAX_RESPONSE_FIELDS = 256

# One prompt may mix text and token ids.
MixedPrompt = StrictStr | BoundedList[StrictInt | StrictStr]


class NativeRequest(GenerationRequest):
    """The fields that `/completion` and `/infill` share."""

    n: int = Field(1, ge=1, le=MAX_CHOICES, validation_alias=AliasChoices("n_cmpl", "n"))
    n_probs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    n_indent: int = Field(0, ge=0, le=_MAX_INDENT)
    t_max_predict_ms: float = 0
    return_tokens: bool = False
    response_fields: BoundedList[str] = Field([], max_length=_MAX_RESPONSE_FIELDS)

    @model_validator(mode="before")
    @classmethod
    def _refuse_post_sampling_probs(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("post_sampling_probs") and data.get("n_probs"):
            raise ValueError("post_sampling_probs is not supported. Leave it out.")
        return data


class NativeCompletionRequest(NativeRequest):
    prompt: StrictStr | BoundedList[StrictInt | MixedPrompt] = Field(examples=["Once upon a time"])


class ExtraChunk(RequestModel):
    """Text from another file, or from elsewhere in the same one."""

    text: str
    filename: str = "tmp"


class InfillRequest(NativeRequest):
    input_prefix: str
    input_suffix: str
    input_extra: BoundedList[ExtraChunk] = Field([], max_length=MAX_CHUNKS)
    prompt: str = Field("", description="The current line, up to the cursor. It follows input_prefix.")


class TokenizeRequest(RequestModel):
    model: str | None = None
    content: str = ""
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeRequest(RequestModel):
    model: str | None = None
    tokens: BoundedList[int] = []
