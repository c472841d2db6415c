"""Joins the server's routes with its middleware."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.routing import Match
from starlette.types import ASGIApp, Receive, Scope, Send

from eagle3_convert.errors import Eagle3Error
from eagle3_gguf.api.openai.requests import explain
from eagle3_gguf.api.service import Service
from eagle3_gguf.engine import Engine
from eagle3_gguf.server.access import Access, Gate
from eagle3_gguf.server.admission import AdmissionControl
from eagle3_gguf.server.bodies import JsonBodies
from eagle3_gguf.server.chat_page import page_routes
from eagle3_gguf.server.errors import ErrorBody, HttpError
from eagle3_gguf.server.metrics import Metrics
from eagle3_gguf.server.routes.anthropic import anthropic_routes
from eagle3_gguf.server.routes.llama_server import llama_server_routes
from eagle3_gguf.server.routes.ollama import ollama_routes
from eagle3_gguf.server.routes.openai import openai_routes
from eagle3_gguf.server.routes.status import status_routes
from eagle3_gguf.server.routes.tokens import token_routes
from eagle3_gguf.server.served import ModelSet, ServedModel, SingleModel
from eagle3_gguf.server.worker import log_failure

# These routes of Ollama's and OpenAI's do not exist here, and their 404 says what to do instead.
_ADVICE_BY_PATH = dict.fromkeys(
    ("/api/pull", "/api/push", "/api/create", "/api/copy", "/api/delete"),
    "A request cannot change this server's models. "
    "Use Ollama itself, or `eagle3-gguf pull` and `rm`, and then start the server again.",
) | dict.fromkeys(
    ("/api/embed", "/api/embeddings", "/v1/embeddings", "/embeddings"),
    "This server only generates text. Use another one for embeddings.",
)

logger = logging.getLogger(__name__)


def _check_route(app: FastAPI, scope: Scope) -> None:
    """Logs and refuses a request for a path that has no route, whatever its body may hold."""
    if all(route.matches(dict(scope))[0] is Match.NONE for route in app.routes):
        # Clients often hide this error. The query is left out, since it may hold a key.
        logger.warning("There is no route for %.16s %.200a.", scope["method"], scope["path"])
        advice = _ADVICE_BY_PATH.get(scope["path"], "/openapi.json lists the routes.")
        raise HttpError(404, f"There is no such route. {advice}")


async def _error_response(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if isinstance(error, RequestValidationError):
        error = explain(error.errors())
    elif isinstance(error, HTTPException):
        refusal = HttpError(error.status_code, f"{error.detail}. /openapi.json lists the routes.")
        response = refusal.response(path)
        response.headers.update(error.headers or {})
        return response
    return HttpError.of(error).response(path)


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
                await HttpError.of(error).response(scope["path"])(scope, receive, send)


def make_app(
    engine: Engine,
    service: Service,
    desk: AdmissionControl,
    metrics: Metrics,
    access: Access,
    *,
    on_loopback: bool,
) -> FastAPI:
    """Builds the application of a server with one model. `desk` admits the requests that generate."""
    return app_for(SingleModel(ServedModel(engine, service, desk)), metrics, access, on_loopback=on_loopback)


def app_for(models: ModelSet, metrics: Metrics, access: Access, *, on_loopback: bool) -> FastAPI:
    """Builds the application. The Host header is checked only if the server listens `on_loopback`."""
    app = FastAPI(
        title="eagle3-gguf",
        version=version("eagle3-gguf"),
        docs_url=None,  # FastAPI's documentation pages load scripts from other sites.
        redoc_url=None,
        redirect_slashes=False,
        responses={"4XX": {"model": ErrorBody}},
    )
    for router in (openai_routes(models), anthropic_routes(models)):
        app.include_router(router, prefix="/v1")
        app.include_router(router, include_in_schema=False)  # Some clients' base URL has no /v1.
    app.include_router(llama_server_routes(models))
    app.include_router(ollama_routes(models))
    app.include_router(token_routes(models))
    app.include_router(status_routes(models, metrics))
    app.include_router(page_routes())
    for kind in (RequestValidationError, HTTPException, HttpError, Eagle3Error):
        app.add_exception_handler(kind, _error_response)

    # The middleware added last sees a request first. CORS precedes the key check, as a preflight has no key.
    app.add_middleware(_CatchUnexpectedErrors)
    app.add_middleware(JsonBodies)
    app.add_middleware(Gate, check=partial(_check_route, app))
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
