"""Anthropic's routes: messages, and the count of their tokens."""

from fastapi import APIRouter
from starlette.responses import Response

from eagle3_gguf.api.anthropic.replies import MessageReply
from eagle3_gguf.api.anthropic.requests import MessagesRequest
from eagle3_gguf.api.reply import Json
from eagle3_gguf.server.admission import MAY_STREAM
from eagle3_gguf.server.routes.tokens import count_tokens
from eagle3_gguf.server.served import ModelSet, ServedModel


def _reply(model: ServedModel, request: MessagesRequest) -> MessageReply:
    return MessageReply(model.service.chat(request.as_chat()), model.service.name, model.engine.ctx_size)


def anthropic_routes(models: ModelSet) -> APIRouter:
    router = APIRouter()

    @router.post("/messages", responses=MAY_STREAM)
    async def messages(request: MessagesRequest) -> Response:
        return models.response(request.model, lambda model: _reply(model, request))

    @router.post("/messages/count_tokens")
    async def count_message_tokens(request: MessagesRequest) -> Json:
        count = await models.call(request.model, lambda model: count_tokens(model, request.as_chat()))
        return {"input_tokens": count}

    return router
