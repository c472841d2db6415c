"""The routes that turn messages into text, and text into tokens and back, without generating."""

from fastapi import APIRouter

from eagle3_gguf.api.llama_server.prompts import check_length
from eagle3_gguf.api.openai.requests import ChatRequest, DetokenizeRequest, TokenizeRequest
from eagle3_gguf.api.reply import Json
from eagle3_gguf.api.service import Service
from eagle3_gguf.engine import Engine


def count_tokens(engine: Engine, service: Service, request: ChatRequest) -> int:
    """Returns the length of a chat's prompt, even if that would not fit in the context."""
    prompt = service.render(request)
    check_length(len(prompt))
    return len(engine.prompter.split(prompt, add_special=True))


def token_routes(engine: Engine, service: Service) -> APIRouter:
    router, prompter = APIRouter(), engine.prompter

    def with_piece(token: int) -> Json:
        piece = prompter.model.piece(token, special=True)
        try:
            return {"id": token, "piece": piece.decode()}
        except UnicodeDecodeError:
            # llama-server also gives a token that is only part of a character as a list of bytes.
            return {"id": token, "piece": list(piece)}

    @router.post("/tokenize")
    def tokenize(request: TokenizeRequest) -> Json:
        check_length(len(request.content))
        tokens = prompter.split(
            request.content, add_special=request.add_special, parse_special=request.parse_special
        )
        return {"tokens": list(map(with_piece, tokens)) if request.with_pieces else tokens}

    @router.post("/detokenize")
    def detokenize(request: DetokenizeRequest) -> Json:
        check_length(len(request.tokens))
        return {"content": prompter.detokenize(request.tokens)}

    @router.post("/apply-template")
    def apply_template(request: ChatRequest) -> Json:
        return {"prompt": service.render(request)}

    return router
