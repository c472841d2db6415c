"""A request that is cancelled or that fails holds up no other."""

import threading

from eagle3_gguf import Engine
from eagle3_gguf.config.sampling import Sampling
from eagle3_gguf.decoding.verify import Target
from eagle3_gguf.server.metrics import Metrics
from eagle3_gguf.server.worker import Job, Worker
from tests.support.generation import greedy
from tests.support.prompts import PROMPT


def submit(worker, engine, prompt, max_tokens):
    """Submits a greedy request, and returns its job, its sequence, and an event that is set when it ends."""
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
        if any(plan.sequence.tokens[0] == 66 and plan.sequence.has_output for plan in plans):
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


def test_a_pass_that_fails_only_when_shared_is_logged(tiny, plain, monkeypatch, caplog):
    verify = Target.verify

    def fail_when_shared(target, plans):
        if len(plans) > 1:
            raise RuntimeError("private words")
        return verify(target, plans)

    monkeypatch.setattr(Target, "verify", fail_when_shared)
    with Engine(tiny.target, tiny.good, threads=1, parallel=2) as engine:
        worker = Worker(engine, metrics := Metrics())
        # Both are queued before the thread starts, so they share a pass.
        jobs = [submit(worker, engine, prompt, 8) for prompt in (PROMPT, [10])]
        with worker:
            assert all(done.wait(60) for *_, done in jobs)
    for job, sequence, _ in jobs:
        expected = greedy(plain, sequence.tokens[: sequence.prompt_length], max_tokens=8)
        assert job.pieces[0][1].result.tokens == expected.tokens
    assert "A pass shared by 2 answers failed with RuntimeError at" in caplog.text
    assert "A request failed" not in caplog.text
    shared = caplog.text.count("A pass shared by")
    assert f'eagle3:failed_passes_total{{kind="shared"}} {shared}.0' in metrics.text().decode()
    assert 'eagle3:failed_passes_total{kind="alone"} 0.0' in metrics.text().decode()
    assert "private" not in caplog.text
