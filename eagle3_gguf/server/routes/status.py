"""The routes that say how the server is doing."""

from fastapi import APIRouter
from starlette.responses import Response

from eagle3_gguf.api.reply import Json
from eagle3_gguf.server.metrics import CONTENT_TYPE, Metrics
from eagle3_gguf.server.model_info import properties
from eagle3_gguf.server.served import ModelSet


def status_routes(models: ModelSet, metrics: Metrics) -> APIRouter:
    router = APIRouter()

    @router.get("/health")
    @router.head("/health", include_in_schema=False)
    @router.get("/v1/health", include_in_schema=False)
    async def health() -> Json:
        return {"status": "ok"}

    @router.get("/props")
    async def props(model: str = "") -> Json:
        async with models.using(model) as served:
            return properties(served.engine, served.service)

    @router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
    async def prometheus_metrics() -> Response:
        return Response(metrics.text(), media_type=CONTENT_TYPE)

    return router
