"""The default number of threads leaves out hyper-threads and efficiency cores."""

import sys

import pytest

from eagle3_gguf.system import cpu

HYBRID = [0, 0, 1, 1, 2, 2, 3, 3, 4, 5, 6, 7]  # four cores with two threads each, and four efficiency cores


@pytest.mark.skipif(sys.platform != "linux", reason="imitates Linux's description of the CPUs")
@pytest.mark.parametrize(
    ("cores", "performance", "allowed", "threads"),
    [
        (range(8), None, range(8), 8),
        ([0, 1, 2, 0, 1, 2], None, range(6), 3),
        ([0, 0], None, range(2), 2),
        (range(8), None, [3], 1),
        (HYBRID, "0-7\n", range(12), 4),
        (HYBRID, "0-3,4,5\n", range(12), 3),
        (HYBRID, "0-7\n", range(9, 12), 3),
        ([], None, range(5), 5),
    ],
)
def test_one_thread_for_each_performance_core(tmp_path, monkeypatch, cores, performance, allowed, threads):
    for number, core in enumerate(cores):
        (folder := tmp_path / f"system/cpu/cpu{number}/topology").mkdir(parents=True)
        (folder / "thread_siblings").write_text(f"{core}\n")
    if performance:
        (tmp_path / "cpu_core").mkdir()
        (tmp_path / "cpu_core/cpus").write_text(performance)
    monkeypatch.setattr(cpu, "_DEVICES", tmp_path)
    monkeypatch.setattr(cpu.os, "sched_getaffinity", lambda _: set(allowed))
    assert cpu.default_threads() == threads
