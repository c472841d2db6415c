"""Reads a request's body within limits, before anything parses it."""

import asyncio
from dataclasses import dataclass

import numpy as np
from pydantic_core import from_json
from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from eagle3_convert.files.inputs import MIB
from eagle3_convert.files.text import without_byte_order_mark
from eagle3_gguf.server.errors import HttpError

MAX_BODY_BYTES = 8 * MIB
MAX_NESTING = 64
MAX_CONTAINERS = 1 << 17  # This counts objects and arrays together.
_READ_SECONDS = 60

_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
# As signed bytes, an opening bracket becomes 1 and a closing one -1, so their running sum is the depth.
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


async def _read_body(request: Request) -> bytes:
    too_large = HttpError(413, f"The body is over the limit of {MAX_BODY_BYTES // MIB} MiB. Send less.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    return without_byte_order_mark(bytes(body))


def check_json(body: bytes) -> None:
    """Refuses a body that is not JSON.

    Nesting and containers are counted first, to bound the parser's work.
    """
    outside_strings = b"".join(body.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"')[::2])
    steps = np.frombuffer(outside_strings.translate(_DEPTH_STEPS, _NOT_BRACKETS), np.int8)
    if steps[: 2 * MAX_CONTAINERS].cumsum().max(initial=0) > MAX_NESTING:
        raise HttpError(400, f"The JSON nests over {MAX_NESTING} levels. Flatten it.")
    if len(steps) > 2 * MAX_CONTAINERS:
        raise HttpError(400, f"The JSON has over {MAX_CONTAINERS} objects and arrays. Send less.")
    try:
        # Unlike Python's parser, this one refuses NaN and unpaired surrogates.
        from_json(body, allow_inf_nan=False)
    except ValueError as error:
        raise HttpError(400, f"The body is not valid JSON ({error}). Send a JSON object in UTF-8.") from None


@dataclass(frozen=True)
class JsonBodies:
    """This middleware reads and checks the body of each POST, and passes it on as JSON.

    Like llama-server it accepts any Content-Type, since `curl -d` sends a wrong one.
    """

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] != "POST":
            return await self.app(scope, receive, send)
        try:
            body = await asyncio.wait_for(_read_body(Request(scope, receive)), _READ_SECONDS)
            check_json(body)
        except ClientDisconnect:
            return None
        except asyncio.TimeoutError:
            late = HttpError(408, f"The body took over {_READ_SECONDS} seconds to come. Send it again.")
            return await late.response(scope["path"])(scope, receive, send)
        except HttpError as error:
            return await error.response(scope["path"])(scope, receive, send)
        MutableHeaders(scope=scope)["content-type"] = "application/json"
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        return await self.app(scope, replay, send)
