"""Anthropic's routes: messages, and the count of their tokens."""

from fastapi import APIRouter
from starlette.responses import Response

from eagle3_gguf.api.anthropic.replies import MessageReply
from eagle3_gguf.api.anthropic.requests import MessagesRequest
from eagle3_gguf.api.reply import Json
from eagle3_gguf.api.service import Service
from eagle3_gguf.engine import Engine
from eagle3_gguf.server.admission import MAY_STREAM, AdmissionControl
from eagle3_gguf.server.routes.tokens import count_tokens


def anthropic_routes(engine: Engine, service: Service, admission: AdmissionControl) -> APIRouter:
    router = APIRouter()

    @router.post("/messages", responses=MAY_STREAM)
    async def messages(request: MessagesRequest) -> Response:
        return admission.response(
            lambda: MessageReply(service.chat(request.as_chat()), service.name, engine.ctx_size)
        )

    @router.post("/messages/count_tokens")
    def count_message_tokens(request: MessagesRequest) -> Json:
        return {"input_tokens": count_tokens(engine, service, request.as_chat())}

    return router
