"""Queues, disconnects, failures and shutting down."""

import signal
import threading
from contextlib import ExitStack

import pytest

import soak
from eagle3_gguf import Engine
from eagle3_gguf.config.sampling import Sampling
from eagle3_gguf.decoding.verify import Target
from eagle3_gguf.server.metrics import Metrics
from eagle3_gguf.server.worker import Job, Worker
from serving import CHAT, start_server
from support import PROMPT, chat_of, greedy
from systems import sends_signals

ENDLESS = chat_of()  # the tiny model never ends an answer, and would take many minutes to fill this context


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
            assert queued.getresponse().readline() == b":\n"  # a keep-alive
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


def submit(worker, engine, prompt, max_tokens):
    """The job, its sequence, and an event for its end."""
    sequence = engine.prompter.start(prompt, Sampling(temperature=0), max_tokens, None, cache_prompt=True)
    worker.submit(job := Job([sequence], (done := threading.Event()).set, streams=False))
    return job, sequence, done


def test_a_cancelled_request_gets_no_further_round(tiny, monkeypatch):
    passes, verify, submitted = [], Target.verify, threading.Event()

    def cancel_in_the_third(target, plans):
        submitted.wait()
        passes.append(plans[0].sequence)
        job.cancelled = len(passes) >= 3
        return verify(target, plans)

    with Engine(tiny.target, tiny.good, threads=1, parallel=1) as engine, Worker(engine, Metrics()) as worker:
        monkeypatch.setattr(Target, "verify", cancel_in_the_third)
        job, first, _ = submit(worker, engine, PROMPT, None)
        _, second, done = submit(worker, engine, [9], 5)
        submitted.set()
        assert done.wait(60)
    assert passes[:4] == [first, first, first, second]


def test_a_request_that_breaks_the_pass_harms_no_other(tiny, plain, monkeypatch, caplog):
    verify = Target.verify

    def fail_on_poison(target, plans):
        if any(plan.sequence.tokens[0] == 66 and plan.sequence.answering for plan in plans):
            raise RuntimeError("private words")
        return verify(target, plans)

    monkeypatch.setattr(Target, "verify", fail_on_poison)
    with Engine(tiny.target, tiny.good, threads=1, parallel=3) as engine, Worker(engine, Metrics()) as worker:
        jobs = [submit(worker, engine, prompt, 200) for prompt in (PROMPT, [66] * 900, [9] * 1500, [10])]
        assert all(done.wait(60) for *_, done in jobs)
    assert isinstance(jobs.pop(1)[0].error, RuntimeError)
    for job, sequence, _ in jobs:
        expected = greedy(plain, sequence.tokens[: sequence.prompt_length], max_tokens=200)
        assert job.pieces[0][1].result.tokens == expected.tokens
    assert "RuntimeError" in caplog.text
    assert "private" not in caplog.text


def test_a_short_soak(server, plain, drafting, monkeypatch):
    cases = soak.make_cases(plain)
    outcomes = soak.send_all(server, cases, range(150))
    assert outcomes.keys() == set(soak.KINDS)
    server.wait_for(processing=0)
    wrong = [case._replace(text=case.text + "x") for case in cases]
    assert "wrong" in soak.send_all(server, wrong, range(20))
