"""The free memory allows for cgroups and for ulimit."""

import sys

import pytest

from eagle3_gguf.system import memory
from tests.support.commands import run_cli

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
