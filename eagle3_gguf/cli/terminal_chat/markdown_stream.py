"""Shows Markdown in a terminal while it is being written."""

import re
import time
from typing import ClassVar

from markdown_it import MarkdownIt
from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.live import Live
from rich.markdown import Markdown, TableElement
from rich.segment import SegmentLines
from rich.table import Table
from rich.text import Text

_REDRAW_SECONDS = 0.15  # drawing takes the cores that the model is using
_DEEPEST = 16  # levels. The parser gives up at 20.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# Rich leaves out whatever looks like HTML, and a link's definition. A model's text must all be shown.
_PARSER = (
    MarkdownIt("commonmark", {"html": False})
    .enable(["strikethrough", "table"])
    .disable(["reference", "image"])
)


def printable(text: str) -> str:
    """Without the characters that a terminal would take as commands."""
    return _CONTROLS.sub("\ufffd", text.replace("\r", ""))


class _FoldingTable(TableElement):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for table in super().__rich_console__(console, options):
            for column in table.columns if isinstance(table, Table) else ():
                column.overflow = "fold"
            yield table


class _Markdown(Markdown):
    elements: ClassVar = {**Markdown.elements, "table_open": _FoldingTable}


def _markdown(text: str) -> RenderableType:
    """Or the text as it is, where Markdown would drop cells past a table's header, or deep nesting."""
    tokens, lines = _PARSER.parse(text), text.split("\n")
    for token in tokens:
        rows = lines[token.map[0] : token.map[1]] if token.type == "table_open" and token.map else []
        bars = [row.strip().strip("|").count("|") for row in rows]
        if token.level >= _DEEPEST or any(count > bars[0] for count in bars):
            return Text(text)
        for child in token.children or ():
            if child.type == "softbreak":  # models end a line where they mean one to end
                child.type = "hardbreak"
    markdown = _Markdown("", hyperlinks=False)
    markdown.parsed = tokens
    return markdown


class MarkdownStream:
    """Finished blocks are printed once. Only the last one is redrawn, and only as much as fits the screen."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._live = Live(console=console, auto_refresh=False, transient=True)
        self._text = ""
        self._drawn_at = 0.0

    def __enter__(self) -> "MarkdownStream":
        self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.update("")
        self._live.stop()
        self._console.print(_markdown(self._text))

    def write(self, text: str) -> None:
        self._text += printable(text)
        if time.monotonic() - self._drawn_at >= _REDRAW_SECONDS:
            self._draw()
            self._drawn_at = time.monotonic()

    def _draw(self) -> None:
        # An unfinished line may yet join the block before it, as "2" becomes "2. " in a list.
        *lines, unfinished = self._text.split("\n")
        starts = [token.map[0] for token in _PARSER.parse("\n".join(lines)) if token.level == 0 and token.map]
        finished = "\n".join(lines[: starts[-1]]) if len(starts) > 1 else ""
        if finished:
            self._text = "\n".join([*lines[starts[-1] :], unfinished])
        shown = self._console.render_lines(_markdown(self._text), pad=False)[
            -max(self._console.height - 2, 1) :
        ]
        self._live.update(SegmentLines(shown, new_lines=True), refresh=True)
        if finished:
            self._console.print(_markdown(finished), "")
