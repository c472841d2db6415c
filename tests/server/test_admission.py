"""The server queues requests, frees the places of clients that leave, and shuts down in order."""

import signal
from contextlib import ExitStack

import pytest

from tests.support.generation import greedy
from tests.support.prompts import chat_of
from tests.support.serving import CHAT, start_server
from tests.support.systems import sends_signals

# The tiny model never ends an answer, and would take many minutes to fill the context.
ENDLESS = chat_of()


@pytest.fixture
def narrow(tiny):
    with start_server(
        "-m", tiny.target, "-md", tiny.good, "-t", 1, "-c", 50_000, "-np", 1, "--max-queue", 1
    ) as server:
        yield server
        assert "Traceback" not in server.log.read_text()


def test_a_full_queue_says_when_to_retry_and_leavers_free_their_places(narrow, plain):
    with narrow.sending(CHAT, ENDLESS):
        narrow.wait_for(processing=1)
        with narrow.sending(CHAT, ENDLESS | {"stream": True}) as queued:
            assert queued.getresponse().readline() == b":\n"  # This is a keep-alive.
            narrow.wait_for(processing=1, deferred=1)
            with narrow.sending(CHAT, ENDLESS) as refused:
                response = refused.getresponse()
                assert (response.status, response.headers["Retry-After"]) == (429, "1")
        narrow.wait_for(processing=1)
    narrow.wait_for(processing=0)
    with narrow.streaming(CHAT, ENDLESS) as chunks:
        next(chunks)
    narrow.wait_for(processing=0)
    assert narrow.metrics()["eagle3:answers_total/cancelled"] == 3
    assert (
        narrow.call(CHAT, chat_of(max_tokens=60))[1]["choices"][0]["message"]["content"]
        == greedy(plain, "Hi").text
    )


@sends_signals
def test_sigterm_finishes_running_and_queued_requests(narrow):
    with ExitStack() as stack:
        blocker = stack.enter_context(narrow.sending(CHAT, ENDLESS))
        narrow.wait_for(processing=1)
        queued = stack.enter_context(narrow.streaming(CHAT, chat_of(max_tokens=300)))
        narrow.wait_for(processing=1, deferred=1)
        narrow.process.send_signal(signal.SIGTERM)
        with pytest.raises(ConnectionError):  # noqa: PT012
            while True:
                narrow.call("/health")
        blocker.close()
        assert list(queued)[-1]["timings"]["predicted_n"] == 300
    assert narrow.process.wait(60) == 0


@sends_signals
def test_a_second_signal_ends_requests_with_an_error(narrow):
    with narrow.streaming(CHAT, ENDLESS) as chunks:
        next(chunks)
        narrow.process.send_signal(signal.SIGINT)
        narrow.process.send_signal(signal.SIGTERM)
        assert list(chunks)[-1]["error"]["type"] == "unavailable_error"
    assert narrow.process.wait(60) == 0
