"""Starts `eagle3-gguf serve` on loopback, and talks to it over plain HTTP."""

import http.client
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
_TIMEOUT_SECONDS = 300


@dataclass(frozen=True)
class Client:
    """An HTTP client of the server on this loopback port."""

    port: int

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    @contextmanager
    def sending(
        self, path: str, body: object = None, headers: Mapping[str, str] | None = None, method: str = ""
    ) -> Iterator[http.client.HTTPConnection]:
        """Sends bytes as they are, and any other body as JSON. Leaving the block disconnects."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, _TIMEOUT_SECONDS)) as connection:
            connection.request(method or ("GET" if data is None else "POST"), path, data, headers or {})
            yield connection

    def call(
        self, path: str, body: object = None, headers: Mapping[str, str] | None = None
    ) -> tuple[int, Any]:
        with self.sending(path, body, headers) as connection, connection.getresponse() as response:
            data = response.read()
            return response.status, json.loads(data) if "json" in response.headers[
                "content-type"
            ] else data.decode()

    @contextmanager
    def streaming(self, path: str, body: Mapping[str, Any]) -> Iterator[Iterator[Any]]:
        with self.sending(path, {**body, "stream": True}) as connection, connection.getresponse() as response:
            if response.status != 200:
                raise RuntimeError(f"HTTP {response.status}: {response.read()!r}")
            yield (json.loads(line[6:]) for line in response if line.startswith(b"data: {"))

    def metrics(self) -> dict[str, float]:
        """Returns the metrics by name, with any label's value after a slash."""
        return {
            "/".join((sample.name, *sample.labels.values())): sample.value
            for family in text_string_to_metric_families(self.call("/metrics")[1])
            for sample in family.samples
        }

    def wait_for(self, *, processing: int, deferred: int = 0) -> None:
        deadline = time.monotonic() + _TIMEOUT_SECONDS / 10
        while True:
            metrics = self.metrics()
            found = metrics["llamacpp:requests_processing"], metrics["llamacpp:requests_deferred"]
            if found == (processing, deferred):
                return
            if time.monotonic() > deadline:
                raise RuntimeError(f"{found[0]} answers are being written, and {found[1]} wait")
            time.sleep(0.005)


@dataclass(frozen=True)
class Server(Client):
    """A client that also holds the server's process and the file of its log."""

    process: "subprocess.Popen[bytes]"
    log: Path


@contextmanager
def start_server(*arguments: object, program: tuple[str, ...] = ("-m", "eagle3_gguf")) -> Iterator[Server]:
    command = [sys.executable, *program, "serve", "--port", "0", *map(str, arguments)]
    # On Windows, the log may still be open for a moment after the kill.
    scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    with scratch as folder, (log := Path(folder, "log")).open("wb") as output:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        try:
            deadline = time.monotonic() + _TIMEOUT_SECONDS
            while not (found := re.search(r"Listening on \S+:(\d+)\n", log.read_text())):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"The server did not start: {log.read_text()}")
                time.sleep(0.02)
            yield Server(int(found[1]), process, log)
        finally:
            process.kill()
            process.wait()
