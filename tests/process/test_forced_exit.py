"""A second signal stops the server even when one of its threads never returns."""

import signal
import time

import pytest

from tests.support.prompts import chat_of
from tests.support.serving import CHAT, start_server
from tests.support.systems import sends_signals

PROGRAM = """
import ctypes, os, time
from eagle3_gguf.api.service import Service
from eagle3_gguf.engine import Engine
from eagle3_gguf.process import forced_exit

def stick(*_):
    {sticking}

{method} = stick
forced_exit.EXIT_SECONDS = forced_exit.KILL_SECONDS = 1000
forced_exit.{limit} = 0.1
import eagle3_gguf.__main__
"""
SLEEPING = "os.write(2, b'stuck'); time.sleep(1000)"
# A call through PyDLL keeps the interpreter's lock, so no Python code runs from the word on.
LOCKING = "libc = ctypes.PyDLL(None); libc.write(2, b'stuck', 5); [libc.sleep(1000) for _ in range(9)]"


@sends_signals
@pytest.mark.parametrize(
    ("method", "sticking", "limit", "status"),
    [
        ("Service.chat", SLEEPING, "EXIT_SECONDS", 1),
        pytest.param("Engine.advance", SLEEPING, "EXIT_SECONDS", 1, marks=pytest.mark.slow),
        ("Engine.advance", LOCKING, "KILL_SECONDS", -9),
    ],
    ids=["preparing a prompt", "in a pass", "keeping the interpreter's lock"],
)
def test_a_second_signal_stops_a_server_that_is_stuck(tiny, method, sticking, limit, status):
    program = ("-c", PROGRAM.format(method=method, sticking=sticking, limit=limit))
    with start_server("-m", tiny.target, "--no-draft", "-t", 1, program=program) as server:
        with server.sending(CHAT, chat_of()):
            deadline = time.monotonic() + 60
            while "stuck" not in server.log.read_text():
                assert time.monotonic() < deadline
                time.sleep(0.02)
        server.process.send_signal(signal.SIGINT)
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == status
        assert "Traceback" not in server.log.read_text()
