"""A target runs on RPC workers, and a worker's failure is explained."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import closing, contextmanager, suppress

import pytest

from eagle3_convert import Eagle3Error
from eagle3_gguf import Engine
from eagle3_gguf.llama import rpc_workers
from tests.support.commands import COMMAND, assert_refused, run_cli
from tests.support.generation import greedy
from tests.support.prompts import PROMPT
from tests.support.rpc_workers import HOST, Relay, free_port
from tests.support.serving import COMPLETIONS, start_server
from tests.support.systems import needs_kernels, sends_signals


def test_two_workers_give_the_targets_text(tiny, workers, plain):
    flags = ["-m", tiny.target, "-md", tiny.good, "--rpc", ",".join(workers), "--chain", 3]
    done = run_cli("generate", "Hi", *flags, "--temp", 0, "-n", 40, "--json")
    assert json.loads(done.stdout)["tokens"] == greedy(plain, "Hi", max_tokens=40).tokens


@needs_kernels
def test_a_round_waits_once_for_the_last_worker_however_much_it_drafts(tiny, start_worker):
    with (
        start_worker() as first, start_worker() as second, closing(Relay(second)) as last,
        Engine(tiny.target, tiny.random, rpc=f"{first},{last}", chain=4, threads=1) as engine,  # its own head
    ):  # fmt: skip
        last.counts.clear()
        rounds = greedy(engine).stats.rounds
    assert rounds <= last.counts["downloads"] <= rounds + 4  # the prompt's logits and taps come apart


@pytest.mark.parametrize("has_library", [True, False])
def test_freeing_a_buffer_on_a_worker_breaks_no_other_context(tiny, workers, plain, has_library):
    """A worker then drops all its graphs. In a process of its own, which a failure would end."""
    script = f"""
from eagle3_gguf import Engine
from eagle3_gguf.kernels import backend
if not {has_library}:
    backend.LIBRARIES /= "absent"
start = lambda: Engine({str(tiny.target)!r}, no_draft=True, rpc={workers[0]!r})
with start() as staying, start() as leaving:
    for step, piece in enumerate(staying.stream({PROMPT}, max_tokens=12, temperature=0)):
        if step == 5:
            leaving.close()
    print(piece.result.tokens)
"""
    done = run_cli("-c", script, command=[sys.executable])
    assert done.stdout.strip() == str(greedy(plain, max_tokens=12).tokens), done.stderr


def test_a_busy_worker_outlives_the_client_that_gave_up_on_it(tiny, start_worker, monkeypatch):
    monkeypatch.setattr("eagle3_gguf.llama.rpc_workers.GREETING_SECONDS", 1)
    with start_worker() as worker:
        with socket.create_connection((HOST, worker.port)) as first_client:
            first_client.sendall(rpc_workers._HELLO)
            assert first_client.recv(rpc_workers._HELLO_REPLY.size, socket.MSG_WAITALL)
            with pytest.raises(Eagle3Error, match="one client"):
                Engine(tiny.target, no_draft=True, rpc=str(worker))
        done = run_cli("generate", "Hi", "-m", tiny.target, "--no-draft", "--rpc", worker, "-n", 2)
        assert done.returncode == 0, done.stderr


def test_serving_from_workers(tiny, workers, plain):
    with start_server("-m", tiny.target, "-md", tiny.good, "--rpc", ",".join(workers), "-t", 1) as server:
        _, reply = server.call(COMPLETIONS, {"prompt": PROMPT, "max_tokens": 30, "temperature": 0, "n": 3})
    assert [choice["text"] for choice in reply["choices"]] == [greedy(plain, max_tokens=30).text] * 3


def test_an_unreachable_worker_is_named(tiny, workers):
    absent = f"{HOST}:{free_port()}"
    done = run_cli("generate", "Hi", "-m", tiny.target, "--rpc", f"{workers[0]},{absent}")
    assert_refused(done, f"Cannot reach the RPC worker {absent}", "ggml-rpc-server")


@contextmanager
def impostor(reply):
    def answer():
        with listener.accept()[0] as connection:
            connection.recv(64)
            connection.sendall(reply)
            with suppress(ConnectionResetError):  # A client that gives up resets the connection.
                connection.recv(1)

    with socket.create_server((HOST, 0)) as listener:
        threading.Thread(target=answer, daemon=True).start()
        yield f"{HOST}:{listener.getsockname()[1]}"


@pytest.mark.parametrize(
    ("reply", "phrase"),
    [
        (b"", "one client at a time"),
        (b"HTTP/1.1 400 Bad Request\r\n" * 3, "not an RPC worker of this engine"),
    ],
)
def test_something_else_on_the_port(tiny, start_worker, monkeypatch, reply, phrase):
    monkeypatch.setattr("eagle3_gguf.llama.rpc_workers.GREETING_SECONDS", 1)
    with impostor(reply) as address, pytest.raises(Eagle3Error, match=phrase):
        Engine(tiny.target, rpc=address)


def test_a_worker_named_twice(tiny, workers):
    with pytest.raises(Eagle3Error, match="twice"):
        Engine(tiny.target, rpc=[workers[0], workers[0].replace(HOST, "localhost")])


def test_an_engine_without_rpc_gets_the_command_to_rebuild_it(tiny, monkeypatch):
    monkeypatch.setattr("eagle3_gguf.llama.rpc_workers.backend_names", lambda: ["CUDA", "CPU"])
    with pytest.raises(Eagle3Error, match=r"-DGGML_CUDA=ON -DGGML_RPC=ON.* pip install"):
        Engine(tiny.target, rpc=f"{HOST}:{free_port()}")


@pytest.mark.slow
@pytest.mark.parametrize("failure", ["dies", pytest.param("freezes", marks=sends_signals)])
def test_a_worker_that_fails_ends_the_run_with_a_message_and_right_text(tiny, start_worker, plain, failure):
    expected = plain.generate("Hi", max_tokens=400, seed=1).text.encode()
    with start_worker() as first, start_worker() as second, closing(Relay(first)) as slow:
        flags = ["-m", tiny.target, "-md", tiny.good, "--rpc", f"{slow},{second}", "--chain", 2, "-t", 1]
        slow.round_trip_seconds = 0.01
        with subprocess.Popen(
            [*COMMAND, *map(str, ["generate", "Hi", *flags, "--seed", 1, "-n", 400])],
            stdout=subprocess.PIPE, stderr=subprocess.PIPE, bufsize=0,
            env=os.environ | {"EAGLE3_GGUF_RPC_TIMEOUT": "5"},
        ) as run:  # fmt: skip
            try:
                start = run.stdout.read(1)
                second.process.kill() if failure == "dies" else second.process.send_signal(signal.SIGSTOP)
                rest, errors = run.communicate(timeout=120)
            finally:
                run.kill()
    assert_refused(
        subprocess.CompletedProcess([], run.returncode, "", errors.decode()), str(second), "went away"
    )
    assert expected.startswith((start + rest).rstrip(b"\n"))
    assert 0 < len(start + rest) < len(expected)
