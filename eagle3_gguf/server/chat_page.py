"""Serves the chat page's files, which are in `page/`."""

from pathlib import Path

from fastapi import APIRouter
from starlette.exceptions import HTTPException
from starlette.responses import HTMLResponse, Response

_FOLDER = Path(__file__).with_name("page")
# Python's own table is not used, because on Windows the registry can change it.
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".mjs": "text/javascript"}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src data:",  # The page's icon is an empty data URL.
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # With the next line, this forbids parsing any string as HTML.
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",  # The browser does not look up the host of a link in an answer.
    "Cache-Control": "no-cache",  # After an upgrade, the browser does not mix old files with new ones.
}


def page_routes() -> APIRouter:
    """Returns the routes of the page, at `/`, and of the files that it loads, under `/page/`."""
    router = APIRouter()
    contents = {
        path.relative_to(_FOLDER).as_posix(): (path.read_bytes(), _MEDIA_TYPES[path.suffix])
        for path in _FOLDER.rglob("*")
        if path.suffix in _MEDIA_TYPES
    }
    page, _ = contents.pop("index.html")

    @router.get("/", response_class=HTMLResponse)
    @router.head("/", include_in_schema=False)  # Ollama's clients check with this that the server is up.
    async def chat_page() -> Response:
        return HTMLResponse(page, headers=_HEADERS)

    @router.get("/page/{name:path}", include_in_schema=False)
    async def page_file(name: str) -> Response:
        if name not in contents:
            raise HTTPException(404)
        content, media_type = contents[name]
        return Response(content, headers=_HEADERS, media_type=media_type)

    return router
