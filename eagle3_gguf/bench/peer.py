"""This module starts the peer, a private llama-server on the loopback interface, and sends it requests."""

import http.client
import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from typing import IO, Any

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.files.text import lossy_text

_HOST = "127.0.0.1"
_TIMEOUT_SECONDS = 900


def find_server(name: str) -> str:
    if (path := shutil.which(os.path.expanduser(name))) is None:
        raise Eagle3Error(f"{name} is not a program that can be run. Give --peer the path of llama-server.")
    return path


@dataclass(frozen=True)
class Peer:
    """A running llama-server."""

    port: int
    process: "subprocess.Popen[bytes]"
    log: IO[bytes]

    def _send(self, route: str, body: object = None) -> tuple[int, bytes]:
        with closing(http.client.HTTPConnection(_HOST, self.port, timeout=_TIMEOUT_SECONDS)) as connection:
            method, data = ("GET", None) if body is None else ("POST", json.dumps(body))
            connection.request(method, route, data, {"Content-Type": "application/json"})
            response = connection.getresponse()
            return response.status, response.read()

    def _failure(self, what: str) -> Eagle3Error:
        self.log.seek(0)
        last_lines = " / ".join(lossy_text(self.log.read()).strip().splitlines()[-3:])
        return Eagle3Error(
            f"The peer {what}. Its log ends: {last_lines or '(empty)'}. "
            "Give --peer a llama-server that knows this drafter's --spec-type."
        )

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError, http.client.HTTPException):
                if self._send("/health")[0] == 200:
                    return
            time.sleep(0.05)
        raise self._failure("did not start")

    def post(self, route: str, body: object) -> Any:
        try:
            status, data = self._send(route, body)
            if status == 200:
                return json.loads(data)
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise self._failure(f"stopped answering ({error})") from error
        raise self._failure(f"answered HTTP {status} ({lossy_text(data[:300])})")


@contextmanager
def start_peer(server: str, arguments: Sequence[object]) -> Iterator[Peer]:
    """Starts `server` on a free port, yields it once it is ready, and kills it afterwards."""
    with socket.socket() as probe:
        probe.bind((_HOST, 0))
        port = probe.getsockname()[1]
    command = [server, "--host", _HOST, "--port", str(port), *map(str, arguments)]
    # llama-server reads settings from these variables, which would make the comparison unfair.
    environment = {
        key: value for key, value in os.environ.items() if not key.startswith(("LLAMA_ARG_", "LLAMA_API_"))
    }
    with tempfile.TemporaryFile() as log:
        try:
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment
            )
        except OSError as error:
            raise Eagle3Error(
                f"Cannot run {server}: {error.strerror}. Give --peer a llama-server."
            ) from error
        try:
            peer = Peer(port, process, log)
            peer.wait_until_ready()
            yield peer
        finally:
            process.kill()
            process.wait()
