"""A GPU's failure is reported with its reason. Here ggml is made to log and abort as a GPU's backend does."""

import json
import sys

import pytest

from eagle3_convert import Eagle3Error
from eagle3_gguf.llama.device_top_k import DeviceTopK
from eagle3_gguf.llama.devices import Device
from eagle3_gguf.process.library import first_error, lib
from tests.support.commands import assert_refused, run_cli
from tests.support.generation import greedy
from tests.support.systems import needs_kernels, needs_posix

pytestmark = needs_posix("way to find ggml's functions through libllama")

FAILING_PASS = """
import resource, sys
from eagle3_gguf.cli.main import main
from eagle3_gguf.process.library import lib
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
ggml, decode, passes = lib.llama_cpp._lib, lib.llama_decode, iter(range(3))
def fail_later(*arguments):
    if next(passes, None) is None:
        for line in ({reason!r}, b"  current device: 0"):
            ggml.ggml_log_internal(4, line)
        ggml.ggml_abort(b"ggml-cuda.cu", 119, {message!r})
    return decode(*arguments)
lib.llama_decode = fail_later
main()
"""
FAILING_START = """
import llama_cpp
start = llama_cpp.llama_backend_init
def fail():
    start()
    llama_cpp.llama_cpp._lib.ggml_log_internal(4, b"failed to initialize CUDA: driver is insufficient")
llama_cpp.llama_backend_init = fail
from eagle3_gguf.cli.main import main
main()
"""


@pytest.fixture
def abort_with(tiny, workers):
    def abort_with(reason, message):
        command = [
            sys.executable,
            "-c",
            FAILING_PASS.format(reason=reason.encode(), message=message.encode()),
        ]
        flags = ["-m", tiny.target, "--no-draft", "--rpc", workers[0], "-t", 1, "--temp", 0]
        return run_cli("generate", "Hi", *flags, command=command)

    return abort_with


@pytest.mark.parametrize(
    ("reason", "remedy"),
    [
        ("out of memory", "Lower -c or -ngl"),
        pytest.param("no kernel image is available", "-DGGML_CUDA=ON", marks=pytest.mark.slow),
        pytest.param("PTX was compiled with an unsupported toolchain", "driver", marks=pytest.mark.slow),
        pytest.param("an illegal memory access was encountered", "doctor", marks=pytest.mark.slow),
    ],
)
def test_a_cuda_abort_ends_the_run_with_its_reason_and_a_remedy(abort_with, reason, remedy):
    assert_refused(abort_with(f"CUDA error: {reason}\n", "CUDA error"), reason, remedy)


@pytest.mark.slow
def test_any_other_abort_stays_one_and_shows_what_was_logged(abort_with):
    done = abort_with("the cause\n", "an assertion failed")
    assert done.returncode < 0
    assert "the cause\nggml-cuda.cu:119: an assertion failed\n" in done.stderr


@pytest.mark.slow
def test_a_backend_that_did_not_start_is_named(tiny):
    command = [sys.executable, "-c", FAILING_START]
    advice = json.loads(run_cli("doctor", "--json", command=command).stdout)["advice"]
    assert "driver is insufficient" in advice[-1]["problem"]
    done = run_cli("generate", "Hi", "-m", tiny.target, "--no-draft", "-n", 1, "-t", 1, command=command)
    assert (done.returncode, "Warning: llama.cpp could not start the GPU (failed to" in done.stderr) == (
        0,
        True,
    )


def log_error(text):
    lib.llama_cpp._lib.ggml_log_internal(4, text)


def test_an_old_error_is_not_blamed_on_a_later_pass(plain):
    log_error(b"old")
    assert first_error() == "old"
    greedy(plain, max_tokens=2)
    assert first_error() == ""


@needs_kernels
def test_a_pass_that_metal_fails_is_noticed_before_its_logits_are_ranked(
    on_workers, worker_names, plain, monkeypatch
):
    """Metal logs the failure of a pass only if it is waited for before another graph starts."""
    monkeypatch.setattr(Device, "is_metal", True)
    engine, unchecked = on_workers(device_draft=worker_names[0], chain=2), []
    assert greedy(engine, max_tokens=8).tokens == greedy(plain, max_tokens=8).tokens
    decode, synchronize, rank = lib.llama_decode, lib.llama_synchronize, DeviceTopK.start

    def start_failing_pass(context, batch):
        if batch.n_tokens == 3 and not batch.embd:  # The target verifies a draft.
            unchecked.append(b"ggml_metal_synchronize: error: command buffer 0 failed with status 5")
        return decode(context, batch)

    def check(context):
        synchronize(context)
        while unchecked:
            log_error(unchecked.pop())

    monkeypatch.setattr(lib, "llama_decode", start_failing_pass)
    monkeypatch.setattr(lib, "llama_synchronize", check)
    monkeypatch.setattr(DeviceTopK, "start", lambda *arguments: unchecked.clear() or rank(*arguments))
    with pytest.raises(Eagle3Error, match=r"command buffer 0 failed.*lower -c or -ngl"):
        greedy(engine)
