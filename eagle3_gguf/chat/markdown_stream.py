"""Shows Markdown in a terminal while it is being written."""

import re
import time

from markdown_it import MarkdownIt
from rich.console import Console
from rich.live import Live
from rich.markdown import Markdown
from rich.segment import SegmentLines

_REDRAW_SECONDS = 0.15  # drawing takes the cores that the model is using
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


def _markdown(text: str) -> Markdown:
    markdown = Markdown("", hyperlinks=False)
    markdown.parsed = _PARSER.parse(text)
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
