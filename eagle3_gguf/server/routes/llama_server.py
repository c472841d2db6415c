"""The routes with which llama-server generates in its own protocol."""

from fastapi import APIRouter
from starlette.responses import Response

from eagle3_gguf.api.llama_server.prompts import completion_prompts, infill_prompt
from eagle3_gguf.api.llama_server.replies import NativeReply
from eagle3_gguf.api.llama_server.requests import InfillRequest, NativeCompletionRequest
from eagle3_gguf.server.admission import MAY_STREAM
from eagle3_gguf.server.served import ModelSet, ServedModel


def llama_server_routes(models: ModelSet) -> APIRouter:
    router = APIRouter()

    @router.post("/completion", responses=MAY_STREAM)
    async def completion(request: NativeCompletionRequest) -> Response:
        def prepare(model: ServedModel) -> NativeReply:
            prompter = model.engine.prompter
            return NativeReply(model.service, prompter, request, completion_prompts(prompter, request))

        return models.response(request.model, prepare)

    @router.post("/infill", responses=MAY_STREAM)
    async def infill(request: InfillRequest) -> Response:
        def prepare(model: ServedModel) -> NativeReply:
            prompter = model.engine.prompter
            return NativeReply(model.service, prompter, request, [infill_prompt(prompter, request)])

        return models.response(request.model, prepare)

    return router
