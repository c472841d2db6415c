"""After a fork an engine works, or raises an error that says why it cannot. It never hangs."""

import os
import subprocess
import sys

import pytest

from eagle3_gguf.process.llama_forks import CAN_END_THREADS

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")

START = """
import os, signal, sys, threading
from eagle3_gguf import Eagle3Error, Engine

def load(**flags):
    return Engine(sys.argv[1], **{"no_draft": True, "threads": 2, "ctx_size": 256} | flags)

def answer(engine):
    return engine.generate("Hello", temperature=0, max_tokens=4).tokens

def in_a_child(*jobs):
    if (child := os.fork()) == 0:
        signal.alarm(60)
        for job in jobs:
            try:
                print(job(), flush=True)
            except Eagle3Error as error:
                print(error, flush=True)
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0
"""


def output_of(script, tiny):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", START + script, tiny.target]
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    return subprocess.check_output(command, text=True, timeout=240, env=environment).splitlines()


def assert_refusals(lines, reason):
    assert lines
    assert all(reason in line and '"spawn"' in line for line in lines), lines


@pytest.mark.skipif(not CAN_END_THREADS, reason="needs an OpenMP runtime that can end its threads")
def test_a_child_runs_its_parents_engine_and_a_new_one_on_two_threads(tiny):
    script = """
for stock in (True, False):
    engine = load(stock_kernels=stock)
    expected = answer(engine)
    in_a_child(lambda: answer(engine) == expected, lambda: answer(load(stock_kernels=stock)) == expected)
    print(answer(engine) == expected, flush=True)
"""
    assert output_of(script, tiny) == ["True"] * 6


def test_threads_that_cannot_be_ended_give_an_error(tiny):
    script = """
from eagle3_gguf.process import llama_forks
llama_forks.CAN_END_THREADS = False
engine = load(threads=1)
expected = answer(engine)
in_a_child(lambda: answer(engine) == expected)
stream = load().stream("Hello")
in_a_child(lambda: next(stream), lambda: answer(engine), load)
"""
    worked, *refusals = output_of(script, tiny)
    assert (worked, len(refusals)) == ("True", 3)
    assert_refusals(refusals, "cannot end")


def test_a_fork_during_another_threads_answer_gives_an_error(tiny):
    script = """
engine, inside, forked = load(threads=1), threading.Event(), threading.Event()

def wait(*_):
    inside.set()
    forked.wait()

thread = threading.Thread(target=lambda: engine("Hello", max_tokens=1, logits_processor=wait))
thread.start()
inside.wait()
in_a_child(lambda: answer(engine), load, engine.close)
forked.set()
thread.join()
in_a_child(lambda: len(answer(engine)))
"""
    *refusals, closed, later = output_of(script, tiny)
    assert (len(refusals), closed, later) == (2, "None", "4")
    assert_refusals(refusals, "while another thread")
