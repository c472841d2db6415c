"""Streams an answer as plain text: its reasoning to standard error, and the rest to standard output."""

import os
import re
import sys
from collections.abc import Iterable
from typing import TextIO

from typer import style

from eagle3_gguf.results import Piece, Result

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Returns the text with no control characters, which a terminal would take as commands."""
    return _CONTROLS.sub("\ufffd", text.replace("\r", ""))


class ReasoningPrinter:
    """Prints reasoning under a heading, dimmed in a terminal, and ends it with a blank line."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._is_open = stream, False
        self._dims = stream.isatty() and not os.environ.get("NO_COLOR")

    def write(self, text: str) -> None:
        if text:
            text = ("" if self._is_open else "Reasoning:\n") + printable(text)
            self._is_open = True
            print(style(text, dim=True) if self._dims else text, end="", file=self._stream, flush=True)

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            print("\n", file=self._stream, flush=True)


def print_answer(pieces: Iterable[Piece], *, show_drafts: bool = False, clean: bool = False) -> Result | None:
    """Prints the pieces and a newline, and returns their result. `clean` replaces control characters."""
    result, reasoning = None, ReasoningPrinter(sys.stderr)
    try:
        for piece in pieces:
            reasoning.write(piece.reasoning)
            if piece.text:
                reasoning.close()
                split = piece.drafted_characters if show_drafts else 0
                drafted = style(piece.text[:split], fg="green") if split else ""
                text = drafted + piece.text[split:]
                print(printable(text) if clean else text, end="", flush=True)
            result = piece.result
    finally:
        reasoning.close()
        print(flush=True)
    return result
