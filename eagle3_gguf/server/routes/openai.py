"""OpenAI's routes: chat completions, completions, responses and models."""

from fastapi import APIRouter, Request
from starlette.responses import Response

from eagle3_gguf.api.block_reply import named_events
from eagle3_gguf.api.openai.requests import ChatRequest, CompletionRequest
from eagle3_gguf.api.reply import Json
from eagle3_gguf.api.responses.envelope import Envelope
from eagle3_gguf.api.responses.replies import ResponseReply
from eagle3_gguf.api.responses.requests import ResponsesRequest
from eagle3_gguf.loading.catalogue import requested_name
from eagle3_gguf.server.admission import MAY_STREAM
from eagle3_gguf.server.errors import HttpError, StreamedError, unknown_model
from eagle3_gguf.server.model_info import model_cards
from eagle3_gguf.server.routes.tokens import count_tokens
from eagle3_gguf.server.served import ModelSet, ServedModel
from eagle3_gguf.text.prompter import PromptTooLongError


def _prepare_response(model: ServedModel, request: ResponsesRequest, *, is_codex: bool) -> ResponseReply:
    service = model.service
    try:
        chat = service.chat(request.as_chat())
    except PromptTooLongError as error:
        if not (is_codex and request.stream):
            raise
        # Codex shortens its history only if it learns of an overflow from `response.failed`.
        envelope, body = Envelope(request, service.name), HttpError.of(error).body()
        raise StreamedError(named_events(envelope.opening() + envelope.failure(body, []))) from None
    return ResponseReply(chat, service.name, request, model.engine.prompter.split)


def openai_routes(models: ModelSet) -> APIRouter:
    router = APIRouter()

    @router.post("/chat/completions", responses=MAY_STREAM)
    async def chat_completions(request: ChatRequest) -> Response:
        return models.response(request.model, lambda model: model.service.chat(request))

    @router.post("/completions", responses=MAY_STREAM)
    async def completions(request: CompletionRequest) -> Response:
        return models.response(request.model, lambda model: model.service.complete(request))

    @router.post("/responses", responses=MAY_STREAM)
    async def responses(request: ResponsesRequest, http: Request) -> Response:
        is_codex = "originator" in http.headers
        return models.response(
            request.model, lambda model: _prepare_response(model, request, is_codex=is_codex)
        )

    @router.post("/chat/completions/input_tokens")
    async def chat_input_tokens(request: ChatRequest) -> Json:
        count = await models.call(request.model, lambda model: count_tokens(model, request))
        return {"object": "response.input_tokens", "input_tokens": count}

    @router.post("/responses/input_tokens")
    async def input_tokens(request: ResponsesRequest) -> Json:
        count = await models.call(request.model, lambda model: count_tokens(model, request.as_chat()))
        return {"object": "response.input_tokens", "input_tokens": count}

    @router.get("/models")
    async def list_models() -> Json:
        return {"object": "list", "data": list(model_cards(models).values())}

    @router.get("/models/{name:path}")
    async def describe_model(name: str) -> Json:
        if (found := requested_name(name, models.facts)) is None:
            raise unknown_model(list(models.facts))
        return model_cards(models)[found]

    return router
