"""`chat`, over pipes and in a terminal of its own."""

import io
import os
import select
import subprocess
import time
from contextlib import contextmanager

import pyte
import pytest
from rich.console import Console

from eagle3_gguf import Eagle3Error, Engine
from eagle3_gguf.cli.terminal_chat import markdown_stream
from eagle3_gguf.cli.terminal_chat.conversation import Conversation
from support import COMMAND, assert_refused, run_cli
from systems import needs_posix

OPTIONS = {"temperature": 0, "max_tokens": 12}


def test_piped_lines_are_the_turns_of_one_conversation(tiny, plain):
    def answer(*texts):
        turns = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
        return plain.generate(turns, system="Be brief.", **OPTIONS).text

    lines = "Hello\r\n\r\nWhy?\r\n/clear\r\nHello\r\n/exit\r\nNever\r\n".encode("utf-8-sig")
    flags = ["-m", tiny.target, "-md", tiny.good, "-t", 1, "--temp", 0, "-n", 12, "--system", "Be brief."]
    done, first = run_cli("chat", *flags, stdin=lines), answer("Hello")
    assert done.stdout == f"{first}\n{answer('Hello', first, 'Why?')}\n{first}\n"
    summaries = [line for line in done.stderr.splitlines() if "own CPU kernels" not in line]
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


def screen_after(output, rows=12):
    screen = pyte.HistoryScreen(60, rows, history=1000)
    pyte.Stream(screen).feed(output.replace("\n", "\r\n"))
    scrolled = ["".join(line[column].data for column in range(60)) for line in screen.history.top]
    return [line.strip() for line in [*scrolled, *screen.display] if line.strip()], screen


@pytest.mark.parametrize("step", [1, 7, 1000])
def test_markdown_ends_up_the_same_however_it_arrives_and_text_stays_text(monkeypatch, step):
    monkeypatch.setattr(markdown_stream, "_REDRAW_SECONDS", 0)
    code = [f"line_{number}()" for number in range(20)]  # taller than the screen
    text = "A **bold** List<int> [red]x[/red]\n\n1. one\n\n2. two\n\n```\n" + "\n\n".join(code) + "\n```\n"
    text += "<div>\n\n[a]: b\n\n\x1b]0;title\x07\x1b[2Jend"
    console = Console(
        file=io.StringIO(), force_terminal=True, width=60, height=12, _environ={"TERM": "xterm"}
    )
    with markdown_stream.MarkdownStream(console) as stream:
        for start in range(0, len(text), step):
            stream.write(text[start : start + step])
    lines, screen = screen_after(console.file.getvalue())
    assert lines[:3] == ["A bold List<int> [red]x[/red]", "1 one", "2 two"]
    assert lines[3:] == [*code, "<div>", "[a]: b", "\ufffd]0;title\ufffd\ufffd[2Jend"]
    assert screen.title == ""


@pytest.mark.parametrize(
    "text",
    [
        "| a | b |\n|-|-|\n| x | " + "y" * 200 + "Z |",
        "| a | b |\n|-|-|\n| `x || y` | Z |",
        "".join("  " * depth + "- x\n" for depth in range(12)) + "\nZ",
        ">" * 25 + " Z",
    ],
)
def test_markdown_that_cannot_be_laid_out_still_shows_all_its_text(text):
    console = Console(file=io.StringIO(), width=60)
    with markdown_stream.MarkdownStream(console) as stream:
        stream.write(text)
    assert "Z" in console.file.getvalue()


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
