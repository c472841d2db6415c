"""Turns exceptions into responses in OpenAI's shape, or in Anthropic's or Ollama's on their routes."""

from typing import Any

from pydantic import BaseModel
from starlette.responses import JSONResponse, Response

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.files.text import valid_text
from eagle3_gguf.api.openai.requests import RequestError
from eagle3_gguf.api.service import TooManyTokensError
from eagle3_gguf.text.prompter import PromptTooLongError

SHUTTING_DOWN = "The server is shutting down. Try again when it is back."
_NAMES_SHOWN = 8
_RETRY = {"Retry-After": "1"}
# Each status has an error type and headers. One that is not listed is an "invalid_request_error".
_KINDS: dict[int, tuple[str, dict[str, str]]] = {
    401: ("authentication_error", {"WWW-Authenticate": "Bearer"}),
    403: ("permission_error", {}),
    404: ("not_found_error", {}),
    429: ("rate_limit_error", _RETRY),
    500: ("server_error", {}),
    503: ("unavailable_error", _RETRY),
}
# Anthropic's types are the same, except for these.
_ANTHROPIC_KINDS = {408: "timeout_error", 413: "request_too_large", 500: "api_error", 503: "overloaded_error"}


def _overflow_message(error: PromptTooLongError) -> str:
    """Returns a message with Anthropic's phrase and llama-server's, at which agents shorten their history.

    Claude Code reads the two numbers to decide how much to drop.
    """
    sizes = f": {error.tokens} tokens > {error.most} maximum" if isinstance(error, TooManyTokensError) else ""
    return f"The prompt is too long{sizes}. It exceeds the available context size. {error}"


class Detail(BaseModel):
    message: str
    type: str
    param: str | None = None
    code: str | None = None


class ErrorBody(BaseModel):
    error: Detail


class OllamaErrorBody(BaseModel):
    error: str


class HttpError(Exception):
    """An error with its HTTP status, whose message is safe to send to the client."""

    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        kind, self._headers = _KINDS.get(status, ("invalid_request_error", {}))
        self._detail = Detail(message=valid_text(message), type=kind, param=param, code=code)

    @classmethod
    def of(cls, error: Exception) -> "HttpError":
        """Turns an `Eagle3Error` into a 400, and an unexpected error into a 500 that omits its text."""
        if isinstance(error, HttpError):
            return error
        if not isinstance(error, Eagle3Error):
            return cls(500, f"The server failed ({type(error).__name__}). Its log says where. Try again.")
        if isinstance(error, PromptTooLongError):
            return cls(400, _overflow_message(error), code="context_length_exceeded")
        return cls(400, str(error), param=error.param if isinstance(error, RequestError) else None)

    def body(self, path: str = "") -> dict[str, Any]:
        """Returns the error in the shape that clients of the route at `path` expect."""
        if path.removeprefix("/v1").startswith("/messages"):
            kind = _ANTHROPIC_KINDS.get(self.status, self._detail.type)
            return {"type": "error", "error": {"type": kind, "message": self._detail.message}}
        if path.startswith("/api/"):
            return OllamaErrorBody(error=self._detail.message).model_dump()
        return ErrorBody(error=self._detail).model_dump()

    def response(self, path: str = "") -> Response:
        return JSONResponse(self.body(path), self.status, self._headers)


def unknown_model(names: list[str]) -> HttpError:
    """Returns the error for a request whose model is none of `names`."""
    others = ", and others that /v1/models lists" if len(names) > _NAMES_SHOWN else ""
    message = f"There is no such model. This server has {', '.join(names[:_NAMES_SHOWN])}{others}."
    return HttpError(404, message, code="model_not_found")


class StreamedError(HttpError):
    """An error that is sent as a whole stream of `events`, for a client that would not understand a 400."""

    def __init__(self, events: bytes) -> None:
        super().__init__(200, "The error is in the stream.")
        self._events = events

    def response(self, path: str = "") -> Response:
        return Response(self._events, media_type="text/event-stream")
