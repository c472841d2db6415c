"""The part of a response that does not depend on its answer, and the numbering of its events."""

import secrets
import time
from itertools import count

from eagle3_gguf.api.reply import Json
from eagle3_gguf.api.responses.requests import ResponsesRequest


class Envelope:
    """Describes the response to one request, which the model `name` answers."""

    def __init__(self, request: ResponsesRequest, name: str) -> None:
        self._numbers = count()
        echoed = request.model_dump(include={"tools", "tool_choice"}, exclude_unset=True)
        self._fixed = {
            "id": f"resp_{secrets.token_hex(16)}",
            "object": "response",
            "created_at": int(time.time()),
            "model": name,
            "error": None,
            "usage": None,
            "store": False,
            "instructions": request.instructions,
            "max_output_tokens": request.max_output_tokens,
            "metadata": request.metadata,
            "parallel_tool_calls": request.parallel_tool_calls is not False,
            "temperature": request.temperature,
            "top_p": request.top_p,
            "tool_choice": echoed.get("tool_choice", "auto"),
            "tools": echoed.get("tools", []),
        }

    def response(self, status: str, items: list[Json]) -> Json:
        details = {"reason": "max_output_tokens"} if status == "incomplete" else None
        return self._fixed | {"status": status, "output": list(items), "incomplete_details": details}

    def event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def opening(self) -> list[Json]:
        response = self.response("in_progress", [])
        return [self.event(kind, response=response) for kind in ("created", "in_progress")]

    def failure(self, body: Json, items: list[Json]) -> list[Json]:
        """Returns an `error` event, at which OpenAI's SDK raises, and then `response.failed` for Codex."""
        error = body["error"]
        code = "invalid_prompt" if error["type"] == "invalid_request_error" else "server_error"
        problem = {"code": error["code"] or code, "message": error["message"]}
        announcement = {**error, **body, "type": "error", "sequence_number": next(self._numbers)}
        return [
            announcement,
            self.event("failed", response=self.response("failed", items) | {"error": problem}),
        ]
