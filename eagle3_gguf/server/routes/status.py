"""The routes of the chat page, and those that say how the server is doing."""

import base64
import hashlib
import re
from importlib.resources import files

from fastapi import APIRouter
from starlette.responses import HTMLResponse, Response

from eagle3_gguf.api.reply import Json
from eagle3_gguf.api.service import Service
from eagle3_gguf.engine import Engine
from eagle3_gguf.server.metrics import CONTENT_TYPE, Metrics
from eagle3_gguf.server.model_info import properties


def _page_headers(page: str) -> dict[str, str]:
    """Returns headers that let the chat page run only its own script and style, and call only this server."""
    hashes = {
        tag: base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
        for tag, text in re.findall(r"<(script|style)>(.*?)</\1>", page, re.DOTALL)
    }
    policy = "".join(f"{tag}-src 'sha256-{digest}'; " for tag, digest in hashes.items())
    policy += "default-src 'none'; connect-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'"
    return {"Content-Security-Policy": policy, "X-Content-Type-Options": "nosniff"}


def status_routes(engine: Engine, service: Service, metrics: Metrics) -> APIRouter:
    router, described = APIRouter(), properties(engine, service)
    page = files("eagle3_gguf.server").joinpath("page.html").read_text(encoding="utf-8")
    page_headers = _page_headers(page)

    @router.get("/", response_class=HTMLResponse)
    async def chat_page() -> Response:
        return HTMLResponse(page, headers=page_headers)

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
