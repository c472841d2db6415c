"""Shows Markdown in a terminal while it is being written."""

import time
from typing import ClassVar

from markdown_it import MarkdownIt
from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.live import Live
from rich.markdown import Markdown, TableElement
from rich.segment import SegmentLines
from rich.table import Table
from rich.text import Text

from eagle3_gguf.cli.plain_answer import printable as printable

_REDRAW_SECONDS = 0.15  # Drawing competes with the model for the CPU.
_MAX_NESTING = 16  # The parser drops whatever is nested 20 levels deep.
# Rich would hide HTML and link definitions. All of a model's text must show, so they are parsed as text.
_PARSER = (
    MarkdownIt("commonmark", {"html": False})
    .enable(["strikethrough", "table"])
    .disable(["reference", "image"])
)


class _FoldingTable(TableElement):
    """A table that wraps long cells, where Rich would cut them short."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for table in super().__rich_console__(console, options):
            for column in table.columns if isinstance(table, Table) else ():
                column.overflow = "fold"
            yield table


class _Markdown(Markdown):
    elements: ClassVar = {**Markdown.elements, "table_open": _FoldingTable}


def _markdown(text: str) -> RenderableType:
    """Returns the text as Markdown, or as plain text if Markdown would lose some of it.

    That happens to a table's row with more cells than its header, and to very deep nesting.
    """
    tokens, lines = _PARSER.parse(text), text.split("\n")
    for token in tokens:
        rows = lines[token.map[0] : token.map[1]] if token.type == "table_open" and token.map else []
        bars = [row.strip().strip("|").count("|") for row in rows]
        if token.level >= _MAX_NESTING or any(count > bars[0] for count in bars):
            return Text(text)
        for child in token.children or ():
            if child.type == "softbreak":  # A model means its line breaks to show.
                child.type = "hardbreak"
    markdown = _Markdown("", hyperlinks=False)
    markdown.parsed = tokens
    return markdown


class MarkdownStream:
    """Draws Markdown as it arrives.

    Finished blocks are printed once. Only the last block is redrawn, and only as much as fits the screen.
    """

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
        visible_rows = max(self._console.height - 2, 1)
        shown = self._console.render_lines(_markdown(self._text), pad=False)[-visible_rows:]
        self._live.update(SegmentLines(shown, new_lines=True), refresh=True)
        if finished:
            self._console.print(_markdown(finished), "")
