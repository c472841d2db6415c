"""The base classes and helpers for protocols whose requests are translated into chat requests."""

import logging
from functools import lru_cache
from typing import ClassVar, TypeVar

from pydantic import ConfigDict, ValidationError, model_validator

from eagle3_gguf.api.openai.requests import ChatRequest, Object, RequestModel, explain

# This replaces media in a tool's result. An agent sends that result again with every later request, so
# refusing it would end the conversation.
MEDIA_NOTE = "[An image or a file is left out here, because the model reads only text.]"

_Model = TypeVar("_Model", bound=RequestModel)

logger = logging.getLogger(__name__)


def validated(model: type[_Model], fields: Object) -> _Model:
    """Builds a request, or a part of one, and raises `RequestError` if the fields do not fit."""
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        raise explain(error.errors()) from None


class TypedPart(RequestModel):
    """The base of a part of a request whose `type` says which other fields it needs."""

    NEEDS: ClassVar[dict[str, tuple[str, ...]]] = {}

    type: str

    @model_validator(mode="after")
    def _require_fields(self) -> "TypedPart":
        for name in self.NEEDS.get(self.type, ()):
            if name not in self.model_fields_set:
                raise ValueError(f"An entry of the type {self.type} has no {name}. Give it one.")
        return self


class TranslatedRequest(RequestModel):
    """The base of a request that may also have any of a chat request's fields, such as `seed` or `min_p`."""

    model_config = ConfigDict(extra="allow")

    model: str | None = None
    stream: bool = False
    extra_params: Object = {}  # llama-server takes its own fields here too.

    def _as_chat(self, **fields: object) -> ChatRequest:
        """Returns the chat request with these fields, where they are not None, and the extra ones."""
        given = {name: value for name, value in fields.items() if value is not None}
        fixed = {"stream": self.stream, "n": 1, "logprobs": False, "top_logprobs": None}
        return validated(ChatRequest, (self.model_extra or {}) | given | self.extra_params | fixed)


def text_parts(texts: list[str]) -> list[Object]:
    return [{"type": "text", "text": text} for text in texts if text]


def function_tool(name: str, description: str, parameters: Object | None) -> Object:
    schema = parameters or {"type": "object", "properties": {}}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


def tool_call(call_id: str, name: str, arguments: str | Object) -> Object:
    return {"id": call_id, "function": {"name": name, "arguments": arguments}}


@lru_cache(maxsize=256)
def log_left_out(kind: str) -> None:
    """Logs, once for each type, that a tool which only the API's maker can run or describe is left out."""
    logger.warning("Tools of the type %a are not supported, so the model is not offered them.", kind)
