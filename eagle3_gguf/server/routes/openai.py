"""OpenAI's routes: chat completions, completions, responses and models."""

from functools import partial

from fastapi import APIRouter, Request
from starlette.responses import Response

from eagle3_gguf.api.block_reply import named_events
from eagle3_gguf.api.openai.requests import ChatRequest, CompletionRequest
from eagle3_gguf.api.reply import Json
from eagle3_gguf.api.responses.envelope import Envelope
from eagle3_gguf.api.responses.replies import ResponseReply
from eagle3_gguf.api.responses.requests import ResponsesRequest
from eagle3_gguf.api.service import Service
from eagle3_gguf.engine import Engine
from eagle3_gguf.server.admission import MAY_STREAM, AdmissionControl
from eagle3_gguf.server.errors import HttpError, StreamedError
from eagle3_gguf.server.model_info import model_card
from eagle3_gguf.server.routes.tokens import count_tokens
from eagle3_gguf.text.prompter import PromptTooLongError


def openai_routes(engine: Engine, service: Service, admission: AdmissionControl) -> APIRouter:
    router, card = APIRouter(), model_card(engine, service)

    def prepare_response(request: ResponsesRequest, *, is_codex: bool) -> ResponseReply:
        try:
            chat = service.chat(request.as_chat())
        except PromptTooLongError as error:
            if not (is_codex and request.stream):
                raise
            # Codex shortens its history only if it learns of an overflow from `response.failed`.
            envelope, body = Envelope(request, service.name), HttpError.of(error).body()
            raise StreamedError(named_events(envelope.opening() + envelope.failure(body, []))) from None
        return ResponseReply(chat, service.name, request, engine.prompter.split)

    @router.post("/chat/completions", responses=MAY_STREAM)
    async def chat_completions(request: ChatRequest) -> Response:
        return admission.response(partial(service.chat, request))

    @router.post("/completions", responses=MAY_STREAM)
    async def completions(request: CompletionRequest) -> Response:
        return admission.response(partial(service.complete, request))

    @router.post("/responses", responses=MAY_STREAM)
    async def responses(request: ResponsesRequest, http: Request) -> Response:
        return admission.response(partial(prepare_response, request, is_codex="originator" in http.headers))

    @router.post("/chat/completions/input_tokens")
    def chat_input_tokens(request: ChatRequest) -> Json:
        return {"object": "response.input_tokens", "input_tokens": count_tokens(engine, service, request)}

    @router.post("/responses/input_tokens")
    def input_tokens(request: ResponsesRequest) -> Json:
        return chat_input_tokens(request.as_chat())

    @router.get("/models")
    async def models() -> Json:
        return {"object": "list", "data": [card]}

    @router.get("/models/{name:path}")
    async def model(name: str) -> Json:
        if name != service.name:
            raise HttpError(
                404, f"There is no such model. This server has {service.name}.", code="model_not_found"
            )
        return card

    return router
