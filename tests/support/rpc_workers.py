"""Starts llama.cpp's RPC workers on loopback, and relays that add latency and count what crosses them."""

import socket
import struct
import subprocess
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from tests.support.llama_source import WORKER

HOST = "127.0.0.1"
_HEADER = struct.Struct("<BQ")
_COMMANDS = {6: "uploads", 8: "downloads", 10: "graphs", 16: "reused graphs", 18: "uploads", 19: "downloads"}


@dataclass(frozen=True)
class RpcWorker:
    """A running ggml-rpc-server. It prints as its address."""

    port: int
    process: "subprocess.Popen[bytes]"

    def __str__(self) -> str:
        return f"{HOST}:{self.port}"


def free_port() -> int:
    with socket.create_server((HOST, 0)) as probe:
        return int(probe.getsockname()[1])


@contextmanager
def start_worker(threads: int = 1) -> Iterator[RpcWorker]:
    command = [str(WORKER), "-H", HOST, "-p", str(port := free_port()), "-t", str(threads)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        deadline = time.monotonic() + 60
        while True:
            with suppress(OSError), socket.create_connection((HOST, port)):
                break
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{WORKER} did not start")
            time.sleep(0.01)
        yield RpcWorker(port, process)
    finally:
        process.kill()
        process.wait()


class Relay:
    """A proxy for one worker. The client waits for each reply, so delaying replies delays each round trip."""

    def __init__(self, worker: RpcWorker) -> None:
        self.round_trip_seconds = 0.0
        self.counts: Counter[str] = Counter()
        self._worker, self._listener = worker, socket.create_server((HOST, 0))
        self._port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def __str__(self) -> str:
        return f"{HOST}:{self._port}"

    def close(self) -> None:
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                ends = self._listener.accept()[0], socket.create_connection((HOST, self._worker.port))
                for source, sink, are_replies in ((*ends, False), (*ends[::-1], True)):
                    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(
                        target=self._pass_on, args=(source, sink, are_replies), daemon=True
                    ).start()

    def _pass_on(self, source: socket.socket, sink: socket.socket, are_replies: bool) -> None:
        size = _HEADER.size - are_replies  # a reply names no command
        with suppress(OSError), source, source.makefile("rb") as incoming:
            while len(header := incoming.read(size)) == size:
                message = header + incoming.read(int.from_bytes(header[-8:], "little"))
                self.counts["bytes down" if are_replies else "bytes up"] += len(message)
                self.counts["round trips" if are_replies else _COMMANDS.get(header[0], "others")] += 1
                if are_replies and self.round_trip_seconds:
                    time.sleep(self.round_trip_seconds)
                sink.sendall(message)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
