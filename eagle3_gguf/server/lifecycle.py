"""Opens the socket, runs the server, and shuts it down gracefully on a signal."""

import asyncio
import errno
import logging
import math
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

import uvicorn

from eagle3_convert.errors import Eagle3Error
from eagle3_gguf.api.service import Service
from eagle3_gguf.config.limits import DEFAULT_TIMEOUT
from eagle3_gguf.engine import Engine
from eagle3_gguf.process.forced_exit import exit_timer
from eagle3_gguf.process.heap import use_one_heap
from eagle3_gguf.process.signals import ENDING_SIGNALS, handling_signals
from eagle3_gguf.server.access import Access, is_loopback
from eagle3_gguf.server.admission import AdmissionControl
from eagle3_gguf.server.app import app_for
from eagle3_gguf.server.connections import IDLE_TIMEOUTS, SEND_BUFFER_BYTES, ConnectionWatch, connection_limit
from eagle3_gguf.server.metrics import Metrics
from eagle3_gguf.server.offers import Offer
from eagle3_gguf.server.pool import ModelPool
from eagle3_gguf.server.served import ModelSet, ServedModel, SingleModel
from eagle3_gguf.server.worker import Worker

_BACKLOG = 2048  # The system holds this many connections until they are accepted.
# asyncio accepts this many connections before any of them is counted, so they must fit in the spare files.
_ACCEPTED_AT_ONCE = 8
_SECONDS_BETWEEN_CHECKS = 0.5  # Late clients are looked for this often.
# After a second signal, clients have this long to receive their errors before their connections are dropped.
_GRACE_SECONDS = 2

logger = logging.getLogger(__name__)


def _cause(error: OSError | ValueError) -> str:
    """Returns why a socket could not be opened.

    `os.strerror` would not do: it knows neither the resolver's error numbers nor Winsock's.
    """
    if isinstance(error, socket.gaierror | ValueError):
        return "there is no such address"
    if error.errno == errno.EADDRINUSE:
        return "it is already in use"
    return str(error.strerror or error).partition(" (while attempting")[0]


def listen(host: str, port: int) -> socket.socket:
    """Returns a listening socket, on IPv4 if the host has both kinds of address.

    Call it before loading the model, so that a port in use is reported at once. Clients that connect
    meanwhile wait until the model is ready.
    """
    try:
        addresses = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, *_, address = min(addresses, key=lambda each: each[0] != socket.AF_INET)
        listener = socket.create_server(address[:4], family=family, backlog=_BACKLOG)
    except (OSError, ValueError) as error:
        raise Eagle3Error(
            f"Cannot listen on {host!r}, port {port}: {_cause(error)}. Change --host or --port."
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SEND_BUFFER_BYTES)
    return listener


class _Server(uvicorn.Server):
    """A uvicorn server that finishes its requests after one signal, and fails them after a second."""

    def __init__(
        self, config: uvicorn.Config, worker: Worker | ModelPool, url: str, watch: ConnectionWatch
    ) -> None:
        super().__init__(config)
        self._worker, self._url, self._watch = worker, url, watch
        self._signals = 0
        self._exit_timer = exit_timer()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().set_exception_handler(self._watch.report_loop_error)
        await super().startup(sockets)
        for listener in sockets or ():
            listener.listen(_BACKLOG)  # asyncio has made the backlog as short as what it accepts at once.
        logger.info("Listening on %s", self._url)
        self._drop_late_clients()

    def _drop_late_clients(self) -> None:
        """Runs until the event loop ends, so that a late client cannot hold up a shutdown either."""
        asyncio.get_running_loop().call_later(_SECONDS_BETWEEN_CHECKS, self._drop_late_clients)
        self._watch.drop_late()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Replaces uvicorn's method, which raises the signal again, so that a clean stop exits with 0."""
        not_ignored = [number for number in ENDING_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
        with handling_signals(not_ignored, self.handle_exit):
            try:
                yield
                self._worker.stop()  # A second signal must also end the wait for a pass that is stuck.
            finally:
                self._exit_timer.cancel()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.should_exit = True
        self._signals += 1
        if self._signals == 2:
            self._exit_timer.start()
            self._worker.give_up()
            asyncio.get_running_loop().call_later(_GRACE_SECONDS, self._watch.drop_all)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self.server_state.tasks:
            logger.info("Finishing the requests in progress. A second signal ends them now.")
        await super().shutdown(sockets)


def run_server(
    listener: socket.socket,
    engine: Engine,
    service: Service,
    access: Access,
    queue: int,
    timeout: float = DEFAULT_TIMEOUT,
) -> None:
    """Serves until a signal comes. Up to `queue` requests may wait beyond those that have a slot.

    A client that stops sending or reading is dropped after `timeout` seconds.
    """
    logger.info("%s", service.describe_tools())
    use_one_heap()
    metrics = Metrics()
    with Worker(engine, metrics) as worker:
        model = ServedModel(engine, service, AdmissionControl(worker, engine.parallel + queue))
        _serve(listener, SingleModel(model), worker, metrics, access, timeout)


def run_pool(
    listener: socket.socket,
    offers: dict[str, Offer],
    access: Access,
    *,
    preloaded: str | None,
    most: int,
    queue: int,
    timeout: float,
) -> None:
    """Serves like `run_server`, with up to `most` of the offered models loaded at a time."""
    use_one_heap()
    metrics = Metrics()
    with ModelPool(offers, metrics, most=most, queue=queue) as pool:
        logger.info("A request can name these models: %s.", ", ".join(offers))
        if preloaded:
            pool.preload(preloaded)
        _serve(listener, pool, pool, metrics, access, timeout)


def _serve(
    listener: socket.socket,
    models: ModelSet,
    worker: Worker | ModelPool,
    metrics: Metrics,
    access: Access,
    timeout: float,
) -> None:
    host, port = listener.getsockname()[:2]
    if not is_loopback(host) and not access.keys:
        logger.warning("Anyone who can reach %s can use this server. Set --api-key, or drop --host.", host)
    watch = ConnectionWatch(timeout, connection_limit())
    config = uvicorn.Config(
        app_for(models, metrics, access, on_loopback=is_loopback(host)),
        loop="asyncio",
        http=watch.protocol(),  # Its parser, h11, limits the size of headers.
        backlog=_ACCEPTED_AT_ONCE,
        ws="none",
        lifespan="off",
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=math.ceil(IDLE_TIMEOUTS * timeout),
    )
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    _Server(config, worker, url, watch).run([listener])
