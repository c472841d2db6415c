"""The project copes with what Windows and macOS do differently, which is acted out here on any system."""

import errno
import json
import platform
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

from eagle3_convert import Eagle3Error
from eagle3_convert.files.outputs import atomic_output
from eagle3_gguf.kernels import backend
from eagle3_gguf.loading.sources import ModelSources
from eagle3_gguf.models import cache
from eagle3_gguf.server.lifecycle import listen
from eagle3_gguf.training.network import Network
from eagle3_gguf.training.recipe import Shape
from eagle3_gguf.training.saved_fit import SavedFit
from eagle3_gguf.training.tables import Tables
from eagle3_gguf.training.trainer import TrainingState
from tests.support.commands import run_cli
from tests.support.generation import greedy
from tests.support.paths import ROOT

# Other packages choose by the system's name, so those that need these are imported first.
WITHOUT_POSIX = """
import asyncio, os, signal, sys
import llama_cpp, prompt_toolkit, psutil, typer, uvicorn
sys.modules.update(dict.fromkeys(["fcntl", "grp", "pty", "pwd", "resource", "termios", "tty"]))
for owner, names in (
    (os, "fork getuid geteuid killpg mkfifo posix_spawn pread sched_getaffinity setsid sysconf wait4"),
    (signal, "SIGALRM SIGHUP SIGKILL SIGPIPE SIGQUIT SIGUSR1 alarm pthread_sigmask"),
):
    for name in names.split():
        vars(owner).pop(name, None)
from eagle3_gguf.cli.main import main
main()
"""


def test_converting_and_generating_need_none_of_posixs_names(tiny, plain, tmp_path):
    pair = ["-m", f"{tiny.folder}:F32", "-md", tiny.good_folder]
    done = run_cli(
        *["generate", "Hi", *pair, "--temp", 0, "-n", 12, "--json"],
        command=[sys.executable, "-c", WITHOUT_POSIX],
        env={"EAGLE3_GGUF_CACHE": tmp_path},
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["tokens"] == greedy(plain, "Hi", max_tokens=12).tokens


@pytest.mark.parametrize(("system", "remedy"), [("Windows", "MinGW-w64's gcc"), ("Linux", "a C compiler")])
def test_missing_kernels_name_the_compiler_that_can_build_them(monkeypatch, tmp_path, system, remedy):
    monkeypatch.setattr(platform, "system", lambda: system)
    monkeypatch.setattr(backend, "LIBRARIES", tmp_path)
    with pytest.raises(backend.UnavailableError, match=remedy):
        backend.open_backend_library()


@pytest.fixture
def files_in_use(monkeypatch):
    """Windows replaces no file that a program has open."""
    replace = Path.replace

    def refuse(path, destination):
        if destination.exists():
            raise PermissionError(errno.EACCES, "Access is denied")
        return replace(path, destination)

    monkeypatch.setattr(Path, "replace", refuse)


def write(path, data):
    with atomic_output(path) as partial:
        partial.write_bytes(data)


def test_an_output_that_is_in_use_is_explained_and_kept(files_in_use, tmp_path):
    write(path := tmp_path / "model.gguf", b"running")
    with pytest.raises(Eagle3Error, match="Close any program"):
        write(path, b"new")
    assert {each.name: each.read_bytes() for each in tmp_path.iterdir()} == {"model.gguf": b"running"}


def test_the_slower_of_two_conversions_takes_the_others_file(files_in_use, tiny, tmp_path, monkeypatch):
    def lose_the_race(checkpoint, target, output, quantisation):
        write(output, b"first")
        write(output, b"second")

    monkeypatch.setenv("EAGLE3_GGUF_CACHE", str(tmp_path))
    monkeypatch.setattr(cache, "write_converted", lose_the_race)
    assert ModelSources.locate(tiny.folder, None, no_draft=True).target_file().read_bytes() == b"first"


@pytest.mark.skipif(not hasattr(psutil.Process, "memory_maps"), reason="macOS does not list a process's maps")
def test_a_resumed_fit_keeps_no_map_of_the_files_that_it_will_replace(tmp_path):
    network = Network(Shape(64, 192, 96, 4, 2, 64, 1e4, 1e-5, False, False))
    tables = Tables(torch.ones(288, 64), torch.ones(96, 64), torch.arange(96))
    (saved := SavedFit(tmp_path, "key")).save(TrainingState(network, tables, {"fc": torch.ones(64, 192)}))
    fit = saved.load()
    assert [each.path for each in psutil.Process().memory_maps() if "fit-key" in each.path] == []
    assert fit.momenta["fc"].all()


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (socket.gaierror(8, "nodename nor servname provided"), "there is no such address"),  # macOS
        (socket.gaierror(11001, "getaddrinfo failed"), "there is no such address"),  # Windows
        (OSError(10049, "Not valid here (while attempting to bind on address ('a', 1))"), "Not valid here"),
    ],
)
def test_other_systems_reasons_for_not_listening(monkeypatch, error, cause):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(socket, "getaddrinfo", fail)
    with pytest.raises(Eagle3Error, match=f": {cause}. Change"):
        listen("localhost", 0)


# In a small process, because on Linux a child's peak starts at its parent's.
MEASURING = """
import os, subprocess, sys
from tests.support.process_memory import wait_for_peak
vars(os).pop(sys.argv[1], None)
script = "import time; held = b'x' * 100_000_000; time.sleep(0.5); del held; time.sleep(0.1); exit(3)"
child = subprocess.Popen([sys.executable, "-c", script])
print(wait_for_peak(child), child.returncode)
"""


@pytest.mark.parametrize("lacking", ["nothing", "wait4"])
def test_a_childs_peak_memory_and_status(lacking):
    printed = subprocess.check_output([sys.executable, "-c", MEASURING, lacking], cwd=ROOT)
    peak, status = map(int, printed.split())
    assert 100e6 < peak < 150e6
    assert status == 3
