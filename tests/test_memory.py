"""The free memory, the estimate, and fitting one to the other on the host."""

import json
import re
import sys

import pytest

import check_estimate
from eagle3_convert import Eagle3Error
from eagle3_gguf import Engine
from eagle3_gguf.bench.contenders import GREEDY
from eagle3_gguf.bench.run import run_benchmark
from eagle3_gguf.llama.devices import HOST
from eagle3_gguf.llama.footprint import DRAFTER, WEIGHTS
from eagle3_gguf.loading.sizing import choose_context_size
from eagle3_gguf.models.defaults import DEFAULT_TARGET
from eagle3_gguf.system import memory
from eagle3_gguf.text.prompt_files import PromptCase
from support import greedy, run_cli

STATISTICS = "anon 5\nactive_file 30\ninactive_file 70\ntotal_active_file 10\ntotal_inactive_file 40\n"


@pytest.mark.parametrize(
    ("own", "files", "left"),
    [
        ("0::/", {"memory.max": 1000, "memory.current": 400, "memory.stat": STATISTICS}, 700),
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": 900, "a/memory.current": 100}, 800),
        ("0::/a", {"a/memory.max": 900, "a/memory.high": 500, "memory.max": 700}, 500),
        ("0::/outside/the/container", {"memory.max": 600}, 600),
        ("0::/", {"memory.max": 100, "memory.current": 300}, 0),
        (
            "5:cpu,cpuacct:/x\n4:memory:/a\n0::/",
            {"memory/a/memory.limit_in_bytes": 1000, "memory/a/memory.usage_in_bytes": 400}
            | {"memory/a/memory.stat": STATISTICS, "memory/x/memory.limit_in_bytes": 1},
            650,
        ),
    ],
)
def test_the_tightest_cgroup_counts_and_its_file_cache_is_free(tmp_path, monkeypatch, own, files, left):
    for name, content in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(memory, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    assert memory.available_memory() == left
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path / "absent")
    assert memory.available_memory() > 1e6


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces them")
@pytest.mark.parametrize("flag", ["-d", "-v"])
def test_ulimit_counts(flag):
    script = "from eagle3_gguf.system.memory import available_memory; print(available_memory())"
    limited = ["sh", "-c", f'ulimit {flag} 1000000 && exec "$0" "$@"', sys.executable]
    assert 0 < int(run_cli("-c", script, command=limited, env={"OPENBLAS_NUM_THREADS": 1}).stdout) < 1024e6


@pytest.mark.skipif(sys.platform != "linux", reason="the estimate's constants were measured on Linux")
@pytest.mark.parametrize("arguments", [{"ctx_size": 1024}, {"ctx_size": 512, "parallel": 2}])
def test_the_estimate_is_within_a_tenth_of_the_peak(smollm, arguments):
    arguments = json.dumps(arguments | {"model": DEFAULT_TARGET, "threads": 1})
    done = run_cli(arguments, command=[sys.executable, check_estimate.__file__])
    assert json.loads(done.stdout)["ratio"] == pytest.approx(1, abs=0.1)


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


def test_a_loaded_models_context_is_checked_roughly(plain, monkeypatch):
    model = plain.prompter.model
    monkeypatch.setattr(
        "eagle3_gguf.loading.sizing.available_memory", lambda: 20_000 * model.cache_bytes_per_token
    )
    assert choose_context_size(model, None, 8) == model.trained_context
    with pytest.raises(Eagle3Error, match="Lower -c or -np"):
        choose_context_size(model, None, contexts=16)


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
