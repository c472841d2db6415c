"""Ollama's routes, under `/api`."""

import time
from collections.abc import Callable

from fastapi import APIRouter
from starlette.responses import JSONResponse, Response

from eagle3_gguf.api.ollama.descriptions import OLLAMA_VERSION, show_reply, tags_entry
from eagle3_gguf.api.ollama.replies import OllamaChatReply, OllamaGenerateReply, OllamaReply, start_generating
from eagle3_gguf.api.ollama.requests import (
    OllamaChatRequest,
    OllamaGenerateRequest,
    OllamaRequest,
    ShowRequest,
)
from eagle3_gguf.api.openai.replies import ChatReply
from eagle3_gguf.api.reply import Json
from eagle3_gguf.server.errors import HttpError, OllamaErrorBody
from eagle3_gguf.server.served import ModelSet, ServedModel


def ollama_routes(models: ModelSet) -> APIRouter:
    router = APIRouter(prefix="/api", responses={"4XX": {"model": OllamaErrorBody}})
    may_stream: dict[int | str, Json] = {200: {"content": {OllamaReply.MEDIA_TYPE: {}}}}

    def answer(
        request: OllamaRequest, kind: type[OllamaReply], start: Callable[[ServedModel], ChatReply]
    ) -> Response:
        # Clients match a reply to a request by this name, so it stays as they spelled it.
        name, arrived = request.model or models.resolve(None), time.monotonic()
        return models.response(name, lambda model: kind(start(model), name, arrived), unloads=request.unloads)

    async def load_or_unload(request: OllamaRequest, kind: type[OllamaReply]) -> Response:
        """Answers a request that has no prompt."""
        name = request.model or models.resolve(None)
        if not request.unloads:
            async with models.using(name):
                return JSONResponse(kind.without_answer(name, "load"))
        if not await models.unload(name):
            raise HttpError(
                400, "This server keeps its one model loaded. Stop the server to free the memory."
            )
        return JSONResponse(kind.without_answer(name, "unload"))

    @router.post("/chat", responses=may_stream)
    async def chat(request: OllamaChatRequest) -> Response:
        if not request.messages:
            return await load_or_unload(request, OllamaChatReply)
        return answer(request, OllamaChatReply, lambda model: model.service.chat(request.as_chat()))

    @router.post("/generate", responses=may_stream)
    async def generate(request: OllamaGenerateRequest) -> Response:
        if not (request.prompt or request.suffix):
            return await load_or_unload(request, OllamaGenerateReply)
        return answer(
            request,
            OllamaGenerateReply,
            lambda model: start_generating(model.service, model.engine.prompter, request),
        )

    @router.get("/tags")
    async def tags() -> Json:
        return {"models": [tags_entry(name, facts) for name, facts in models.facts.items()]}

    @router.get("/ps")
    async def loaded_models() -> Json:
        return {
            "models": [
                tags_entry(name, models.facts[name]) | {"context_length": model.engine.ctx_size}
                for name, model in models.loaded().items()
            ]
        }

    @router.post("/show")
    def show(request: ShowRequest) -> Json:
        return show_reply(models.facts[models.resolve(request.model)])

    @router.get("/version")
    async def version() -> Json:
        return {"version": OLLAMA_VERSION}

    return router
