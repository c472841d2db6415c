"""Admits requests to the worker's queue, and sends their replies, whole or as a stream."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

from pydantic_core import to_json
from starlette.concurrency import run_in_threadpool
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from eagle3_convert.errors import Eagle3Error
from eagle3_gguf.api.openai.usage import usage
from eagle3_gguf.api.reply import BaseReply
from eagle3_gguf.results import Piece
from eagle3_gguf.server.errors import HttpError
from eagle3_gguf.server.worker import Job, Worker, log_failure

KEEP_ALIVE_SECONDS = 1.0
# /openapi.json says this of a route that generates.
MAY_STREAM: dict[int | str, Any] = {200: {"content": {"text/event-stream": {}}}}
_STREAM_HEADERS = [
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Without this, nginx would buffer the stream.
]

PieceBatch = dict[int, list[Piece]]  # The key is the index of a choice.

logger = logging.getLogger(__name__)


class _JobHandle:
    """The event loop's side of a job. It collects the pieces, and cancels the job if the client leaves."""

    def __init__(self, reply: BaseReply, receive: Receive) -> None:
        self._loop, self._updated = asyncio.get_running_loop(), asyncio.Event()
        self.job = Job(reply.sequences, self._wake, streams=reply.streams)
        self.unfinished = len(reply.sequences)
        self.watcher = asyncio.create_task(self._cancel_on_disconnect(receive))

    def _wake(self) -> None:
        """Wakes `batches`. The worker's thread calls it."""
        with suppress(RuntimeError):  # The event loop may have closed.
            self._loop.call_soon_threadsafe(self._updated.set)

    async def _cancel_on_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self.job.cancelled = True
        self._updated.set()

    async def batches(self) -> AsyncIterator[PieceBatch]:
        """Yields new pieces until every choice has ended, or the job is cancelled or fails.

        After `KEEP_ALIVE_SECONDS` with no pieces, it yields an empty batch.
        """
        while self.unfinished and not self.job.cancelled:
            timer = self._loop.call_later(KEEP_ALIVE_SECONDS, self._updated.set)
            await self._updated.wait()
            self._updated.clear()
            timer.cancel()
            batch: PieceBatch = defaultdict(list)
            while self.job.pieces:
                index, piece = self.job.pieces.popleft()
                batch[index].append(piece)
                self.unfinished -= piece.result is not None
            yield batch


class AdmissionControl:
    """Admits up to `places` requests at a time, running or queued, and answers any more with a 429."""

    def __init__(self, worker: Worker, places: int) -> None:
        self._worker, self._places = worker, places

    async def answer(
        self, prepare: Callable[[], BaseReply], scope: Scope, receive: Receive, send: Send
    ) -> None:
        """Admits a request and sends its reply. `prepare` tokenizes, so it runs off the event loop."""
        if not self._places:
            raise HttpError(429, "The queue is full. Try again soon, or raise --max-queue or -np.")
        self._places -= 1
        try:
            await self._answer(await run_in_threadpool(prepare), scope, receive, send)
        finally:
            self._places += 1

    async def _answer(self, reply: BaseReply, scope: Scope, receive: Receive, send: Send) -> None:
        handle, started = _JobHandle(reply, receive), time.monotonic()
        self._worker.submit(handle.job)
        try:
            if reply.streams:
                await self._stream(reply, handle, scope["path"], send)
            else:
                await (await self._whole(reply, handle, scope["path"]))(scope, receive, send)
        finally:
            handle.job.cancelled = True
            handle.watcher.cancel()
        error, counts = handle.job.error, usage(reply.sequences, reply.per_prompt)
        if error and not isinstance(error, Eagle3Error | HttpError):
            log_failure(error)
        logger.info(
            "%s %s: %d prompt tokens (%d cached) and %d generated, in %.2f s",
            "Failed" if error else "Cancelled" if handle.unfinished else "Answered",
            scope["path"],
            counts["prompt_tokens"],
            counts["prompt_tokens_details"]["cached_tokens"],
            counts["completion_tokens"],
            time.monotonic() - started,
        )

    async def _whole(self, reply: BaseReply, handle: _JobHandle, path: str) -> Response:
        answers: PieceBatch = {}
        async for batch in handle.batches():
            answers |= batch
        if handle.unfinished:
            return HttpError.of(handle.job.error or HttpError(400, "The client has gone.")).response(path)
        whole = reply.whole(answers[index] for index in sorted(answers))
        return Response(to_json(whole), media_type="application/json")

    async def _stream(self, reply: BaseReply, handle: _JobHandle, path: str, send: Send) -> None:
        headers = [(b"content-type", reply.MEDIA_TYPE.encode()), *_STREAM_HEADERS]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        if opening := reply.framed(reply.opening_chunks()):
            await send({"type": "http.response.body", "body": opening, "more_body": True})
        sent = time.monotonic()
        async for batch in handle.batches():
            data = reply.framed(
                chunk for index, pieces in batch.items() for chunk in reply.chunks(index, pieces)
            )
            if data or time.monotonic() - sent > KEEP_ALIVE_SECONDS / 2:
                await send(
                    {"type": "http.response.body", "body": data or reply.keep_alive(), "more_body": True}
                )
                sent = time.monotonic()
        if error := handle.job.error:
            ending = reply.framed(reply.failure_chunks(HttpError.of(error).body(path)))
        elif handle.unfinished:
            ending = b""  # The client has gone.
        else:
            ending = reply.framed(reply.closing_chunks()) + reply.STREAM_END
        await send({"type": "http.response.body", "body": ending})

    def response(self, prepare: Callable[[], BaseReply]) -> Response:
        """Returns the response for a route that generates. `prepare` is called if the request is admitted."""
        return DeferredResponse(partial(self.answer, prepare))


class DeferredResponse(Response):
    """A response that hands the connection to `answer`.

    Starlette's own responses notice that a client has left only when they next write.
    """

    def __init__(self, answer: Callable[[Scope, Receive, Send], Awaitable[None]]) -> None:
        super().__init__()
        self._answer = answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._answer(scope, receive, send)
