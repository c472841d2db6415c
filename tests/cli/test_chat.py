"""`chat` holds a conversation, over pipes and in a terminal."""

import io
import os
import select
import subprocess
import time
from contextlib import contextmanager, redirect_stdout

import pyte
import pytest

from eagle3_gguf import Eagle3Error, Engine
from eagle3_gguf.cli.terminal_chat.conversation import Conversation
from eagle3_gguf.cli.terminal_chat.terminal import run_chat
from tests.support.commands import COMMAND, assert_refused, run_cli
from tests.support.scripted_answers import script_answers
from tests.support.systems import needs_posix

OPTIONS = {"temperature": 0, "max_tokens": 12}


def test_piped_lines_are_the_turns_of_one_conversation(tiny, plain):
    def answer(*texts):
        turns = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
        return plain.generate(turns, system="Be brief.", **OPTIONS).text

    lines = "Hello\r\n\r\nWhy?\r\n/clear\r\nHello\r\n/exit\r\nNever\r\n".encode("utf-8-sig")
    flags = ["-m", tiny.target, "-md", tiny.good, "-t", 1, "--temp", 0, "-n", 12, "--system", "Be brief."]
    done, first = run_cli("chat", *flags, stdin=lines), answer("Hello")
    assert done.stdout == f"{first}\n{answer('Hello', first, 'Why?')}\n{first}\n"
    drafter, *summaries = [line for line in done.stderr.splitlines() if "own CPU kernels" not in line]
    assert drafter == f"Drafting with {tiny.good} and the lookup."
    assert ["cached" in line for line in summaries] == [False, True, True]
    assert_refused(run_cli("chat", *flags, "-c", 64, stdin=b"word " * 40), "context of 64")
    assert_refused(run_cli("chat", *flags, "--stop", ""), "--stop")


def test_old_turns_go_when_the_context_fills_and_a_refused_message_loses_nothing(tiny, caplog):
    with Engine(tiny.target, ctx_size=400, threads=1) as engine:
        conversation = Conversation(engine, "Be brief.", **OPTIONS)
        for number in range(12):
            *_, last = conversation.reply(f"Message {number}")
            assert len(last.result.tokens) == 12
            assert conversation.turns[-2:] == [
                {"role": "user", "content": f"Message {number}"},
                {"role": "assistant", "content": last.result.text},
            ]
        assert conversation.turns[0]["role"] == "user"
        assert 1 <= caplog.text.count("forgotten") <= 4
        before = list(conversation.turns)
        with pytest.raises(Eagle3Error, match="raise -c"):
            list(conversation.reply("word " * 200))
        assert conversation.turns == before


class Terminal:
    def __init__(self, descriptor):
        self.descriptor, self.unread = descriptor, b""

    def type(self, keys):
        os.write(self.descriptor, keys.encode())

    def wait_for(self, text):
        deadline = time.monotonic() + 120
        while text.encode() not in self.unread:
            assert time.monotonic() < deadline, self.unread[-2000:]
            if select.select([self.descriptor], [], [], 1)[0]:
                self.unread += os.read(self.descriptor, 65536)
        before, _, self.unread = self.unread.partition(text.encode())
        return before.decode(errors="replace")

    def send(self, keys):
        self.wait_for("\x1b[?2004h")  # the line editor is listening
        self.type(keys)


@contextmanager
def chat_in_a_terminal(*flags):
    ours, theirs = os.openpty()
    environment = os.environ | {
        "TERM": "xterm",
        "PROMPT_TOOLKIT_NO_CPR": "1",
        "COLUMNS": "200",
        "LINES": "30",
    }
    command = [*COMMAND, "chat", *map(str, flags)]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=environment) as process:
        try:
            yield Terminal(ours), process
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)


@needs_posix("pseudo-terminals that Python can open")
def test_editing_history_and_a_stopped_reply_in_a_terminal(smollm):
    with chat_in_a_terminal("-m", smollm.model_path, "-md", smollm.draft_path, "--temp", 0, "-c", 1024) as (
        terminal,
        process,
    ):
        terminal.send("What is the capital of Italy?" + "\x7f" * 6 + "France?\r")
        assert "Paris" in terminal.wait_for("tok/s")
        terminal.send("/clear\r")
        terminal.send("half a thought\x03")
        terminal.send("\x1b[A\x1b[A\r")
        assert "Paris" in terminal.wait_for("tok/s")
        terminal.send("Write a very long story\x1b\rabout a fox.\r")
        terminal.wait_for("\x1b[?2004l")
        terminal.wait_for(" the ")
        process.send_signal(2)
        terminal.wait_for("Stopped.")
        terminal.send("\x1b[200~" + "word " * 1100 + "\x1b[201~\r")
        terminal.wait_for("raise -c")
        terminal.send("Stop. What is the capital of Spain?\r")
        terminal.wait_for("cached")
        terminal.send("\x04")
        assert process.wait(60) == 0


@needs_posix("pseudo-terminals that Python can open")
def test_keys_that_are_pressed_during_a_reply_leave_no_line_twice(tiny):
    flags = [tiny.target, "--no-draft", "-t", 1, "--temp", 0, "-c", 8000]
    with chat_in_a_terminal(*flags) as (terminal, process):
        terminal.send("/nope\r")
        terminal.wait_for("not a command")
        terminal.send("Hi\r")
        terminal.wait_for("\x1b[?2004l")
        start = terminal.wait_for("\ufffd").rpartition("\x1b[?25l")[2] + "\ufffd"  # The reply is being drawn.
        terminal.type("\x03")
        process.send_signal(2)  # The terminal is not the process's own, so it sends no signal itself.
        drawn = start + terminal.wait_for("Stopped.")
        terminal.send("/bye\r")
        assert process.wait(60) == 0
        assert echoes(terminal.descriptor)
    screen = pyte.HistoryScreen(200, 30, history=1000)
    pyte.Stream(screen).feed(drawn)
    final = drawn.rpartition("\x1b[2K")[2]  # This was printed after the last erasure.
    assert len(screen.history.top) + screen.cursor.y == final.count("\n")
    assert "^C" not in drawn


def echoes(descriptor):
    import termios

    return bool(termios.tcgetattr(descriptor)[3] & termios.ECHO)


@needs_posix("pseudo-terminals that Python can open")
def test_a_terminal_shows_dim_reasoning_and_then_the_answer_as_markdown(plain, monkeypatch):
    class Screen(io.StringIO):
        def isatty(self):
            return True

    script_answers(monkeypatch, "<think>Hm, **so**.</think>**Four**.")
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("eagle3_gguf.cli.terminal_chat.terminal._typed_messages", lambda: iter(["Sum?"]))
    ours, theirs = os.openpty()
    with open(ours), open(theirs) as keys, redirect_stdout(output := Screen()):
        monkeypatch.setattr("sys.stdin", keys)
        run_chat(Conversation(plain, separate_reasoning=True), str)
    screen = pyte.Screen(200, 10)
    pyte.Stream(screen).feed(output.getvalue().replace("\n", "\r\n"))
    assert [line.rstrip() for line in screen.display[:5]] == ["Reasoning:", "Hm, **so**.", "", "Four.", ""]
    assert output.getvalue().startswith("\x1b[2m")
