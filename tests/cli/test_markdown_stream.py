"""The terminal chat draws Markdown while it streams in."""

import io

import pyte
import pytest
from rich.console import Console

from eagle3_gguf.cli.terminal_chat import markdown_stream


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
