"""The routes that turn messages into text, and text into tokens and back, without generating."""

from fastapi import APIRouter

from eagle3_gguf.api.llama_server.prompts import check_length
from eagle3_gguf.api.llama_server.requests import DetokenizeRequest, TokenizeRequest
from eagle3_gguf.api.llama_server.tokens import tokenize_reply
from eagle3_gguf.api.openai.requests import ChatRequest
from eagle3_gguf.api.reply import Json
from eagle3_gguf.server.served import ModelSet, ServedModel


def count_tokens(model: ServedModel, request: ChatRequest) -> int:
    """Returns the length of a chat's prompt, even if that would not fit in the context."""
    prompt = model.service.render(request)
    check_length(len(prompt))
    return len(model.engine.prompter.split(prompt, add_special=True))


def token_routes(models: ModelSet) -> APIRouter:
    router = APIRouter()

    @router.post("/tokenize")
    async def tokenize(request: TokenizeRequest) -> Json:
        check_length(len(request.content))
        return await models.call(request.model, lambda model: tokenize_reply(model.engine.prompter, request))

    @router.post("/detokenize")
    async def detokenize(request: DetokenizeRequest) -> Json:
        check_length(len(request.tokens))
        text = await models.call(
            request.model, lambda model: model.engine.prompter.detokenize(request.tokens)
        )
        return {"content": text}

    @router.post("/apply-template")
    async def apply_template(request: ChatRequest) -> Json:
        return {"prompt": await models.call(request.model, lambda model: model.service.render(request))}

    return router
