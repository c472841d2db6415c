"""Drops the connections of clients that stop sending or reading, and keeps their number within the limit.

uvicorn times only the silence between one response and the next request.
"""

import asyncio
import logging
import math
import sys
import time
from collections.abc import Iterable
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

# A connection may be idle between requests for this many timeouts. By default that is longer than clients
# keep one, or they could reuse it just as it closes.
IDLE_TIMEOUTS = 2.5
# The system would buffer megabytes, which hides for many minutes that a client has stopped reading.
SEND_BUFFER_BYTES = 1 << 16
_SPARE_FILES = 128  # These are for the process's own files, and for connections that are being accepted.
_MAX_CONNECTIONS = 1 << 14
_SECONDS_BETWEEN_WARNINGS = 60

logger = logging.getLogger(__name__)


def connection_limit() -> int:
    """Returns how many connections may be open without using up the process's file descriptors."""
    if sys.platform == "win32":
        return _MAX_CONNECTIONS
    import resource

    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return _MAX_CONNECTIONS if files < 0 else min(max(files - _SPARE_FILES, files // 4), _MAX_CONNECTIONS)


class Connection(H11Protocol):
    """An HTTP connection that knows how long it has waited for its client.

    The server's own time, in the queue or in a pass, never counts against the client.
    """

    watch: "ConnectionWatch"

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.waiting_since = self._last_read = time.monotonic()
        self._unsent, self._is_idle = 0, False
        self.watch.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self.watch.forget(self)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        # Headers must arrive within one timeout in all, and a body may take one for each of its parts.
        if self._is_idle or self._has_request:
            self.waiting_since, self._is_idle = time.monotonic(), False

    def on_response_complete(self) -> None:
        self.waiting_since, self._is_idle = time.monotonic(), True
        super().on_response_complete()

    @property
    def _has_request(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    @property
    def is_being_answered(self) -> bool:
        """Whether a whole request has come, and its response is not finished."""
        return self._has_request and not self.cycle.more_body

    def sends_late(self, now: float, timeout: float) -> bool:
        """Returns whether the client's next request, or the rest of one, is overdue."""
        if self.is_being_answered or self.transport.get_write_buffer_size():
            return False
        return now - self.waiting_since > timeout * (IDLE_TIMEOUTS if self._is_idle else 1)

    def reads_late(self, now: float, timeout: float) -> bool:
        """Returns whether the client has stopped reading, judging by the progress between calls."""
        before, self._unsent = self._unsent, self.transport.get_write_buffer_size()
        if not before or self._unsent < before:
            self._last_read = now
        return now - self._last_read > timeout


class ConnectionWatch:
    """Keeps one server's connections within a `timeout` in seconds, and within a `limit` on their number."""

    def __init__(self, timeout: float, limit: int) -> None:
        self._timeout, self._limit = timeout, limit
        self._open: set[Connection] = set()
        self._warned_at: dict[str, float] = {}

    def protocol(self) -> type[Connection]:
        """Returns the class that uvicorn should use for each connection."""
        return type("WatchedConnection", (Connection,), {"watch": self})

    def add(self, connection: Connection) -> None:
        """Takes in a new connection. Past the limit, it drops the one that has been idle longest."""
        self._open.add(connection)
        if len(self._open) > self._limit:
            self._warn(
                f"{self._limit} connections are open, so the longest idle ones are being closed. "
                "If that many clients are expected, raise ulimit -n."
            )
            waiting = (each for each in self._open if not each.is_being_answered)
            self._drop([min(waiting, key=lambda each: each.waiting_since)])

    def forget(self, connection: Connection) -> None:
        self._open.discard(connection)

    def drop_late(self) -> None:
        """Drops every connection whose client is late. That also cancels its request."""
        now = time.monotonic()
        if stalled := [each for each in self._open if each.reads_late(now, self._timeout)]:
            self._warn(f"A client read nothing for {self._timeout:g} s (--timeout), so it was dropped.")
            self._drop(stalled)
        self._drop([each for each in self._open if each.sends_late(now, self._timeout)])

    def drop_all(self) -> None:
        self._drop(list(self._open))

    def report_loop_error(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """Handles the event loop's errors. asyncio would log a traceback for each connection that waits."""
        if "socket" in context and isinstance(error := context.get("exception"), OSError):
            self._warn(f"A connection could not be accepted: {error.strerror}. Raise ulimit -n.")
        else:
            loop.default_exception_handler(context)

    def _drop(self, connections: Iterable[Connection]) -> None:
        for connection in connections:
            self.forget(connection)
            connection.transport.abort()  # Closing would wait for the client to read what is buffered.

    def _warn(self, message: str) -> None:
        """Logs a warning, unless the same one was logged a short while ago."""
        now = time.monotonic()
        if now - self._warned_at.get(message, -math.inf) > _SECONDS_BETWEEN_WARNINGS:
            self._warned_at[message] = now
            logger.warning("%s", message)
