"""Clients that stop sending or reading are dropped, and hold up no other.

The tests wait for what must happen in the end, and never measure how long it took.
"""

import select
import socket
import sys
import time
from contextlib import ExitStack, suppress

import pytest

from tests.support.prompts import chat_of
from tests.support.serving import CHAT, start_server

PATIENCE = 120  # seconds
HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"


@pytest.fixture(scope="module")
def impatient(tiny):
    flags = ["--no-draft", "-t", 1, "-c", 50_000, "-np", 1, "--max-queue", 0, "--timeout", 1]
    with start_server("-m", tiny.target, *flags) as server:
        yield server
        assert "Traceback" not in server.log.read_text()


def connect(stack, server, data=b""):
    connection = stack.enter_context(socket.create_connection(("127.0.0.1", server.port), PATIENCE))
    connection.sendall(data)
    return connection


def read_until_closed(connection):
    data = b""
    with suppress(ConnectionError):
        while part := connection.recv(1 << 16):
            data += part
    return data


def test_late_clients_are_dropped_but_not_one_that_waits_for_its_answer(impatient):
    with ExitStack() as stack:
        stack.enter_context(impatient.sending(CHAT, chat_of()))  # The tiny model never ends an answer.
        impatient.wait_for(processing=1)
        half_a_body = b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{"
        late = [connect(stack, impatient, data) for data in (b"", HEALTH[:20], half_a_body)]
        answered = [connect(stack, impatient, data) for data in (HEALTH, HEALTH + HEALTH[:20])]
        trickling, deadline = connect(stack, impatient, HEALTH[:-2] + b"X: "), time.monotonic() + PATIENCE
        with suppress(ConnectionError):
            while not select.select([trickling], [], [], 0.1)[0]:
                assert time.monotonic() < deadline
                trickling.sendall(b"x")
        assert [read_until_closed(each) for each in (*late, trickling)] == [b""] * 4
        assert all(read_until_closed(each).count(b"200 OK") == 1 for each in answered)
        assert impatient.metrics()["llamacpp:requests_processing"] == 1
    impatient.wait_for(processing=0)


def test_a_client_that_never_reads_loses_its_place(impatient):
    with impatient.sending(CHAT, chat_of(stream=True, logprobs=True, top_logprobs=20)):
        impatient.wait_for(processing=1)
        deadline = time.monotonic() + PATIENCE
        while (status := impatient.call(CHAT, chat_of(max_tokens=1))[0]) == 429:
            assert time.monotonic() < deadline
            time.sleep(0.1)
    assert status == 200
    assert "A client read nothing for 1 s" in impatient.log.read_text()


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no limit on open files to set")
def test_more_silent_connections_than_files_stop_no_request(tiny):
    limited = "import resource as r; r.setrlimit(r.RLIMIT_NOFILE, (128, 128)); import eagle3_gguf.__main__"
    # With this timeout, only the limit on their number can close the connections.
    flags = ["--no-draft", "-t", 1, "-c", 50_000, "--timeout", 100_000]
    with start_server("-m", tiny.target, *flags, program=("-c", limited)) as server, ExitStack() as stack:
        stack.enter_context(server.sending(CHAT, chat_of()))
        server.wait_for(processing=1)
        silent = [connect(stack, server) for _ in range(150)]
        assert server.call("/health")[0] == 200
        assert read_until_closed(silent[0]) == b""
        assert server.metrics()["llamacpp:requests_processing"] == 1
        (warning,) = server.log.read_text().partition("Listening")[2].splitlines()[1:]
        assert "raise ulimit -n" in warning
