"""Defines the server's routes, and `make_app` joins them with the middleware."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from eagle3_convert.errors import Eagle3Error
from eagle3_gguf.api.openai.replies import Json
from eagle3_gguf.api.openai.requests import (
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    TokenizeRequest,
    explain,
)
from eagle3_gguf.api.service import Service
from eagle3_gguf.engine import Engine
from eagle3_gguf.server.access import Access, Gate
from eagle3_gguf.server.admission import AdmissionControl
from eagle3_gguf.server.bodies import JsonBodies
from eagle3_gguf.server.chat_page import page_routes
from eagle3_gguf.server.errors import ErrorBody, HttpError
from eagle3_gguf.server.metrics import CONTENT_TYPE, Metrics
from eagle3_gguf.server.model_info import model_card, properties
from eagle3_gguf.server.worker import log_failure

MAX_TOKENIZED = 1 << 20  # This counts characters for /tokenize, and tokens for /detokenize.


def _openai_routes(engine: Engine, service: Service, admission: AdmissionControl) -> APIRouter:
    router, card = APIRouter(), model_card(engine, service)
    may_stream: dict[int | str, Any] = {200: {"content": {"text/event-stream": {}}}}

    @router.post("/chat/completions", responses=may_stream)
    async def chat_completions(request: ChatRequest) -> Response:
        return admission.response(partial(service.chat, request))

    @router.post("/completions", responses=may_stream)
    async def completions(request: CompletionRequest) -> Response:
        return admission.response(partial(service.complete, request))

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


def _token_routes(engine: Engine) -> APIRouter:
    router, prompter = APIRouter(), engine.prompter

    def check_length(length: int) -> None:
        if length > MAX_TOKENIZED:
            raise HttpError(
                400, f"That is over the limit of {MAX_TOKENIZED} characters or tokens. Send it in parts."
            )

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

    return router


def _status_routes(engine: Engine, service: Service, metrics: Metrics) -> APIRouter:
    router, described = APIRouter(), properties(engine, service)

    @router.get("/health")
    @router.head("/health", include_in_schema=False)
    @router.get("/v1/health", include_in_schema=False)
    async def health() -> Json:
        return {"status": "ok"}

    @router.get("/props")
    async def props() -> Json:
        return described

    @router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
    async def prometheus_metrics() -> Response:
        return Response(metrics.text(), media_type=CONTENT_TYPE)

    return router


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        error = explain(error.errors())
    elif isinstance(error, HTTPException):
        response = HttpError(error.status_code, f"{error.detail}. /openapi.json lists the routes.").response()
        response.headers.update(error.headers or {})
        return response
    return HttpError.of(error).response()


@dataclass(frozen=True)
class _CatchUnexpectedErrors:
    """This middleware answers with a 500. Starlette's own logs the error's text, which may quote a prompt."""

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self.app(scope, receive, send)
        except Exception as error:
            log_failure(error)
            with suppress(RuntimeError):  # The response may have begun already.
                await HttpError.of(error).response()(scope, receive, send)


def make_app(
    engine: Engine,
    service: Service,
    desk: AdmissionControl,
    metrics: Metrics,
    access: Access,
    *,
    on_loopback: bool,
) -> FastAPI:
    """Builds the application. `desk` admits the requests that generate.

    The Host header is checked only if the server listens `on_loopback`.
    """
    app = FastAPI(
        title="eagle3-gguf",
        version=version("eagle3-gguf"),
        docs_url=None,  # FastAPI's documentation pages load scripts from other sites.
        redoc_url=None,
        redirect_slashes=False,
        responses={"4XX": {"model": ErrorBody}},
    )
    openai_routes = _openai_routes(engine, service, desk)
    app.include_router(openai_routes, prefix="/v1")
    app.include_router(openai_routes, include_in_schema=False)  # Some clients' base URL has no /v1.
    app.include_router(_token_routes(engine))
    app.include_router(_status_routes(engine, service, metrics))
    app.include_router(page_routes())
    for kind in (RequestValidationError, HTTPException, HttpError, Eagle3Error):
        app.add_exception_handler(kind, _error_response)

    # The middleware added last sees a request first. CORS precedes the key check, as a preflight has no key.
    app.add_middleware(_CatchUnexpectedErrors)
    app.add_middleware(JsonBodies)
    app.add_middleware(Gate, check=access.check_key)
    if access.origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=access.origins,
            allow_methods=("GET", "POST"),
            allow_headers=("*",),
            expose_headers=("Retry-After",),
        )
    app.add_middleware(Gate, check=access.check_origin)
    if on_loopback:
        app.add_middleware(Gate, check=access.check_host)
    return app
