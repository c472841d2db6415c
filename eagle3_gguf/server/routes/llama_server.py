"""The routes with which llama-server generates in its own protocol."""

from fastapi import APIRouter
from starlette.responses import Response

from eagle3_gguf.api.llama_server.prompts import completion_prompts, infill_prompt
from eagle3_gguf.api.llama_server.replies import NativeReply
from eagle3_gguf.api.llama_server.requests import InfillRequest, NativeCompletionRequest
from eagle3_gguf.api.service import Service
from eagle3_gguf.engine import Engine
from eagle3_gguf.server.admission import MAY_STREAM, AdmissionControl


def llama_server_routes(engine: Engine, service: Service, admission: AdmissionControl) -> APIRouter:
    router, prompter = APIRouter(), engine.prompter

    @router.post("/completion", responses=MAY_STREAM)
    async def completion(request: NativeCompletionRequest) -> Response:
        return admission.response(
            lambda: NativeReply(service, prompter, request, completion_prompts(prompter, request))
        )

    @router.post("/infill", responses=MAY_STREAM)
    async def infill(request: InfillRequest) -> Response:
        return admission.response(
            lambda: NativeReply(service, prompter, request, [infill_prompt(prompter, request)])
        )

    return router
