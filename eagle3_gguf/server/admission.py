"""Carries a request from the queue to its last byte."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import suppress
from functools import partial

from pydantic_core import to_json
from starlette.concurrency import run_in_threadpool
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from eagle3_convert.errors import Eagle3Error
from eagle3_gguf.api.openai.replies import Json, Reply
from eagle3_gguf.api.openai.usage import usage
from eagle3_gguf.results import Piece
from eagle3_gguf.server.errors import HttpError
from eagle3_gguf.server.worker import Job, Worker, log_failure

KEEP_ALIVE_SECONDS = 1.0
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the stream back
]

PieceBatch = dict[int, list[Piece]]  # by choice

logger = logging.getLogger(__name__)


class _Exchange:
    """One reply's job, seen from the event loop."""

    def __init__(self, reply: Reply, receive: Receive) -> None:
        self._loop, self._news = asyncio.get_running_loop(), asyncio.Event()
        self.job = Job(reply.sequences, self._wake, streams=reply.request.stream)
        self.unfinished = len(reply.sequences)
        self.watcher = asyncio.create_task(self._cancel_on_disconnect(receive))

    def _wake(self) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._news.set)

    async def _cancel_on_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self.job.cancelled = True
        self._news.set()

    async def batches(self) -> AsyncIterator[PieceBatch]:
        """Until all is answered or the client is gone. An empty one comes after each spell of silence."""
        while self.unfinished and not self.job.cancelled:
            timer = self._loop.call_later(KEEP_ALIVE_SECONDS, self._news.set)
            await self._news.wait()
            self._news.clear()
            timer.cancel()
            batch: PieceBatch = defaultdict(list)
            while self.job.pieces:
                index, piece = self.job.pieces.popleft()
                batch[index].append(piece)
                self.unfinished -= piece.result is not None
            yield batch


def _events(chunks: Iterable[Json]) -> bytes:
    return b"".join([b"data: %s\n\n" % to_json(chunk) for chunk in chunks])


class AdmissionControl:
    """Admits so many requests at a time, running or waiting."""

    def __init__(self, worker: Worker, places: int) -> None:
        self._worker, self._places = worker, places

    async def answer(self, prepare: Callable[[], Reply], scope: Scope, receive: Receive, send: Send) -> None:
        if not self._places:
            raise HttpError(429, "The queue is full. Try again soon, or raise --max-queue or -np.")
        self._places -= 1
        try:
            await self._answer(await run_in_threadpool(prepare), scope, receive, send)
        finally:
            self._places += 1

    async def _answer(self, reply: Reply, scope: Scope, receive: Receive, send: Send) -> None:
        exchange, started = _Exchange(reply, receive), time.monotonic()
        self._worker.submit(exchange.job)
        try:
            if reply.request.stream:
                await self._stream(reply, exchange, send)
            else:
                await (await self._whole(reply, exchange))(scope, receive, send)
        finally:
            exchange.job.cancelled = True
            exchange.watcher.cancel()
        error, counts = exchange.job.error, usage(reply.sequences, reply.request.n)
        if error and not isinstance(error, Eagle3Error | HttpError):
            log_failure(error)
        logger.info(
            "%s %s: %d prompt tokens (%d cached) and %d generated, in %.2f s",
            "Failed" if error else "Cancelled" if exchange.unfinished else "Answered",
            scope["path"],
            counts["prompt_tokens"],
            counts["prompt_tokens_details"]["cached_tokens"],
            counts["completion_tokens"],
            time.monotonic() - started,
        )

    async def _whole(self, reply: Reply, exchange: _Exchange) -> Response:
        answers: PieceBatch = {}
        async for batch in exchange.batches():
            answers |= batch
        if exchange.unfinished:
            return HttpError.of(exchange.job.error or HttpError(400, "The client has gone.")).response()
        whole = reply.whole(answers[index] for index in sorted(answers))
        return Response(to_json(whole), media_type="application/json")

    async def _stream(self, reply: Reply, exchange: _Exchange, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": list(_STREAM_HEADERS)})
        sent = time.monotonic()
        async for batch in exchange.batches():
            data = _events(chunk for index, pieces in batch.items() for chunk in reply.chunks(index, pieces))
            if data or time.monotonic() - sent > KEEP_ALIVE_SECONDS / 2:
                await send({"type": "http.response.body", "body": data or b":\n\n", "more_body": True})
                sent = time.monotonic()
        if error := exchange.job.error:
            ending = _events([HttpError.of(error).body()])
        else:
            ending = _events(reply.closing_chunks()) + b"data: [DONE]\n\n"
        await send({"type": "http.response.body", "body": ending})

    def response(self, prepare: Callable[[], Reply]) -> Response:
        return _Deferred(partial(self.answer, prepare))


class _Deferred(Response):
    """Starlette's own responses notice a client that has gone only when they next write."""

    def __init__(self, answer: Callable[[Scope, Receive, Send], Awaitable[None]]) -> None:
        super().__init__()
        self._answer = answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._answer(scope, receive, send)
