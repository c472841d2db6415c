"""The context and the weights are fitted to the host's free memory."""

import re

import pytest

from eagle3_convert import Eagle3Error
from eagle3_gguf import Engine
from eagle3_gguf.bench.contenders import GREEDY
from eagle3_gguf.bench.run import run_benchmark
from eagle3_gguf.llama.devices import HOST
from eagle3_gguf.llama.footprint import DRAFTER, WEIGHTS
from eagle3_gguf.text.prompt_files import PromptCase
from tests.support.generation import greedy


def total(engine):
    return sum(engine.fit.footprint.values())


@pytest.fixture
def leave_free(monkeypatch):
    monkeypatch.setattr("eagle3_gguf.loading.memory_fit._SPARE_SHARE", 0)
    return lambda size: monkeypatch.setattr("eagle3_gguf.loading.memory_fit.available_memory", lambda: size)


@pytest.fixture
def start(tiny):
    return lambda **options: Engine(tiny.target, tiny.good, **{"threads": 1} | options)


def test_an_open_context_shrinks_to_the_longest_that_fits_beside_the_drafter(start, leave_free, plain):
    with start(ctx_size=1024) as asked:
        leave_free(total(asked))
    with start() as fitted, start(no_draft=True) as alone:
        assert (fitted.ctx_size, fitted.fit.footprint[HOST, DRAFTER] > 0) == (1024, True)
        assert alone.ctx_size > 1024
        assert greedy(fitted).tokens == greedy(plain).tokens


def test_a_context_that_was_asked_for_is_refused_with_one_that_fits(start, leave_free):
    with start(ctx_size=1024) as asked:
        leave_free(total(asked))
    with pytest.raises(Eagle3Error, match=r"Lower -c to 1024, which would fit\. --fit off"):
        start(ctx_size=2048)
    with start(ctx_size=2048, fit=False) as anyway:
        assert anyway.ctx_size == 2048


def test_weights_past_the_memory_stay_in_their_file(start, leave_free, plain, caplog):
    with start(ctx_size=512) as asked:
        leave_free(total(asked) - asked.fit.footprint[HOST, WEIGHTS] / 2)
    with start() as engine:
        assert engine.layout.placement.stays_mapped
        assert greedy(engine).tokens == greedy(plain).tokens
    assert "weights are read from disk" in caplog.text


def test_the_context_of_every_slot_must_fit(start, leave_free):
    with start(ctx_size=1024, parallel=2) as asked:
        leave_free(total(asked))
    start(ctx_size=1024, parallel=2).close()
    with pytest.raises(Eagle3Error, match="Lower -c"):
        start(ctx_size=1024, parallel=3)


def test_a_benchmark_refuses_a_contender_that_would_read_from_disk(tiny, start, leave_free, monkeypatch):
    with start(ctx_size=512, no_draft=True) as alone:
        sizes = iter([1e12, total(alone) - alone.fit.footprint[HOST, WEIGHTS] / 2])
    monkeypatch.setattr("eagle3_gguf.loading.memory_fit.available_memory", lambda: next(sizes))
    arguments = {"model": tiny.target, "draft": tiny.good, "ctx_size": 512, "threads": 1}
    with pytest.raises(Eagle3Error, match="own copy of the model"):
        run_benchmark(arguments, [PromptCase("", "Hi", "")], 8, GREEDY, None, tune_peer=False, ablate=False)


def test_when_nothing_fits(start, leave_free):
    leave_free(1e5)
    with pytest.raises(Eagle3Error, match=r"256 tokens this needs about .* smaller model"):
        start()


def test_a_huge_context_is_added_up_without_being_built(start):
    with pytest.raises(Eagle3Error, match="Lower -c to") as refusal:
        start(ctx_size=1 << 24, parallel=64)
    # Keys and values of 8 layers, in F16, for each of 2 ** 30 cells.
    assert (
        float(re.search(r"about ([\d,.]+) GB", str(refusal.value))[1].replace(",", "")) > 4096 * 2**30 / 1e9
    )
