"""scripts/gpu_bundle's parts survive their journey, and its runner resumes and reports every failure."""

import json
import os
import random
import shutil
import subprocess
import sys
import tarfile
import time
from contextlib import suppress

import psutil
import pytest

from scripts.bundle import cuda, pack, parts
from scripts.bundle.steps import DONE, FAILED, UNFINISHED, Runner, Step
from tests.support.systems import needs_posix

pytestmark = needs_posix("process groups")

AMPLE_SECONDS = 300


def shell(name, script, **options):
    return Step(name, [["sh", "-c", script]], **options)


@pytest.fixture
def run(tmp_path):
    """Gives a function that runs steps as a new call of the command would, and returns the report."""

    def run(*steps, seconds=AMPLE_SECONDS):
        runner = Runner(
            steps, tmp_path, tmp_path / "work", tmp_path / "result.json", {"PATH": "/usr/bin:/bin"}
        )
        status, report = runner.run(seconds), json.loads((tmp_path / "result.json").read_bytes())
        assert report["status"] == status
        return status, report["steps"]

    return run


def packed(folder, data, part_bytes):
    (folder / "file").write_bytes(data)
    with tarfile.open(folder / "code.tar.gz", "w:gz") as archive:
        archive.add(folder / "file", "inside/file")
    return parts.split(folder / "code.tar.gz", folder, part_bytes)


@pytest.mark.parametrize("seed", range(4))
def test_parts_may_arrive_in_any_order_and_a_damaged_one_is_named(run, tmp_path, seed):
    chance = random.Random(seed)
    data, limit = chance.randbytes(chance.randrange(3000, 6000)), chance.randrange(700, 1500)
    step = Step("code", parts=packed(tmp_path, data, limit))
    travelling = {name: (tmp_path / name).read_bytes() for name in step.parts}
    assert max(map(len, travelling.values())) == limit
    for name in travelling:
        (tmp_path / name).unlink()
    for name in chance.sample(list(travelling), len(travelling)):
        (tmp_path / name).write_bytes(travelling[name][:-1])
        status, steps = run(step)
        assert (status, name in steps["code"]["reason"]) == (UNFINISHED, True)
        (tmp_path / name).write_bytes(travelling[name])
    assert run(step)[0] == DONE
    assert (tmp_path / "work/inside/file").read_bytes() == data


def test_a_step_runs_once_unless_its_command_or_an_earlier_part_changes(run, tmp_path):
    for data, word in ((b"old", "a"), (b"old", "a"), (b"old", "b"), (b"new", "b")):
        if not (tmp_path / "file").exists() or data == b"new":
            code = Step("code", parts=packed(tmp_path, data, 1000))
        assert run(code, shell("build", f"echo {word} $(cat inside/file) >> seen", needs=["code"]))[0] == DONE
    assert (tmp_path / "work/seen").read_text().splitlines() == ["a old", "b old", "b new"]


def test_a_build_is_stopped_with_its_children_and_carries_on_in_the_next_run(run, tmp_path):
    build = shell("build", "test -e child || { sleep 600 & echo $! > child; wait; }")
    steps = build, shell("measure", "echo '{\"speed\": 2}'", needs=["build"], is_measurement=True)
    status, report = run(*steps, seconds=1)
    assert (status, report["build"]["status"], report["measure"]["runs"]) == (UNFINISHED, UNFINISHED, 0)
    child = int((tmp_path / "work/child").read_text())
    with suppress(psutil.NoSuchProcess):  # It may be left as a zombie, where no process adopts orphans.
        while psutil.Process(child).status() != psutil.STATUS_ZOMBIE:
            assert psutil.Process(child).create_time() > time.time() - 60
    status, report = run(*steps)
    assert (status, report["build"]["runs"], report["measure"]["result"]) == (DONE, 2, {"speed": 2})


def test_a_measurement_that_outlasts_a_whole_run_fails_and_the_next_one_runs(run):
    steps = shell("endless", "sleep 600", is_measurement=True), shell("quick", "echo ok", is_measurement=True)
    status, report = run(*steps, seconds=0.1)
    assert (status, report["endless"]["status"], report["quick"]["runs"]) == (UNFINISHED, FAILED, 0)
    status, report = run(*steps)
    assert (status, report["endless"]["runs"], report["quick"]["result"]) == (FAILED, 1, ["ok"])


def test_a_failure_is_reported_with_its_reason_and_holds_up_only_what_needs_it(run, tmp_path):
    steps = (
        shell("build", "test -e mended || { echo 'x.cu: error: why'; seq 100; exit 3; }"),
        shell("after", "true", needs=["build"], is_measurement=True),
        Step("absent", [["no-such-program"]], is_measurement=True),
        shell("apart", "true", is_measurement=True),
    )
    status, report = run(*steps)
    assert (status, [each["status"] for each in report.values()]) == (FAILED, [FAILED] * 3 + [DONE])
    assert ("status 3" in report["build"]["reason"], report["build"]["log"][0]) == (True, "x.cu: error: why")
    assert "'build', which failed" in report["after"]["reason"]
    assert "no-such-program" in report["absent"]["reason"]
    (tmp_path / "work/mended").touch()
    assert [each["status"] for each in run(*steps)[1].values()] == [DONE, DONE, FAILED, DONE]


def test_the_runner_needs_only_the_standard_library_and_says_what_it_waits_for(tmp_path):
    waiting = {name: {f"{name}-1.part": "0"} for name in ("code", "model")}
    pack.write_runner(
        tmp_path / "run.pyz", {"parts": waiting, "python": "2.7", "model": "model.gguf", "cmake": []}
    )
    done = subprocess.run(
        [sys.executable, "-IS", tmp_path / "run.pyz", "--cpu"], capture_output=True, text=True
    )
    assert (done.returncode, "code-1.part" in done.stdout) == (75, True), done.stderr
    (line,) = json.loads((tmp_path / "result.json").read_bytes())["steps"]["python"]["log"]
    assert line.startswith("The wheels are for Python 2.7")


def test_the_sources_keep_cuda_and_the_server_and_drop_the_rest(llama_sources):
    kept = {name.removeprefix("llama.cpp/") for _, name in pack.llama_cpp_files(llama_sources)}
    for folder in ("ggml/src/ggml-cuda", "ggml/src/ggml-cpu", "src", "common"):
        code = (path for path in (llama_sources / folder).rglob("*") if path.suffix.startswith((".c", ".h")))
        assert {path.relative_to(llama_sources).as_posix() for path in code} <= kept
    assert {"tools/server/main.cpp", "ggml/src/ggml-backend.cpp", "LICENSE"} <= kept
    assert not [name for name in kept if name.startswith(("models/", "docs/", "ggml/src/ggml-vulkan/"))]


def test_the_project_travels_with_what_the_steps_run_and_without_weights():
    kept = {name.removeprefix("project/") for _, name in pack.project_files()}
    scripts = {"scripts/device_check.py", "scripts/bench_pass_costs.py", "tests/support/tiny_models.py"}
    assert scripts | {"eagle3_gguf/data/bench-prompts.jsonl", "eagle3_gguf/kernels/src/formats.h"} <= kept
    assert not [name for name in kept if name.endswith((".gguf", ".eagle3-pack", ".npz"))]


def test_the_chat_page_travels_whole_with_the_licence_that_pyproject_names():
    page = {path for path in (pack.ROOT / "eagle3_gguf/server/page").rglob("*") if path.is_file()}
    assert pack.ROOT / "eagle3_gguf/server/page/vendor/LICENSE" in page
    assert page <= {path for path, _ in pack.project_files()}


@pytest.mark.slow
def test_the_steps_scripts_start_from_the_packed_files_without_the_test_packages(tmp_path):
    for path, name in pack.project_files():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, tmp_path / name)
    absent = ["matplotlib", "openai", "pytest", "scipy", "transformers"]
    program = f"import sys; sys.modules.update(dict.fromkeys({absent}))\n"
    program += "import bench_draft_graph, bench_pass_costs, device_check, eagle3_gguf.cli.main"
    folders = os.pathsep.join(("project", "project/convert", "project/scripts"))
    done = subprocess.run(
        [sys.executable, "-c", program],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": folders},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr


def test_cublas_and_the_drivers_stub_get_substitutes_only_if_the_toolkit_lacks_them(tmp_path, monkeypatch):
    def add(name):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
        return tmp_path / name

    (wrapper := add("bin/nvcc")).write_text(f"#!/bin/sh\necho '#$ _HERE_={tmp_path}/toolkit/bin' >&2\n")
    wrapper.chmod(0o755)
    monkeypatch.setenv("CUDACXX", str(wrapper))
    monkeypatch.setattr(cuda, "_SYSTEM_HEADERS", tmp_path)
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    add("nvidia/cu13/include/cublas_v2.h")
    substitutes = {f"-DCUDA_cublas_LIBRARY={add('nvidia/cu13/lib/libcublas.so.13')}", "-DGGML_CUDA_NO_VMM=ON"}
    assert substitutes <= set(cuda.cmake_options(tmp_path))
    add("toolkit/lib64/stubs/libcuda.so")
    add("toolkit/include/cublas_v2.h")
    assert not substitutes & set(cuda.cmake_options(tmp_path))
