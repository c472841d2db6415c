"""Reads a chat's messages and shows its replies, in a terminal or over pipes."""

import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress

from prompt_toolkit import PromptSession
from prompt_toolkit.key_binding import KeyBindings
from rich.console import Console

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.files.inputs import read_stream
from eagle3_gguf.cli.terminal_chat.conversation import Conversation
from eagle3_gguf.cli.terminal_chat.markdown_stream import MarkdownStream, printable
from eagle3_gguf.process.signals import handling_signals
from eagle3_gguf.results import Result

_HELP = "Ctrl-C stops a reply, Alt-Enter starts a new line, /clear starts over, and /exit or Ctrl-D leaves."


def _typed_messages() -> Iterator[str]:
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    session: PromptSession[str] = PromptSession("> ", key_bindings=keys)
    while True:
        try:
            yield session.prompt()
        except KeyboardInterrupt:  # As in a shell, Ctrl-C only discards the line.
            continue
        except EOFError:
            return


def _piped_messages() -> Iterator[str]:
    if sys.stdin is not None:
        yield from read_stream(sys.stdin.buffer, "Standard input").split("\n")


@contextmanager
def _deferred_interrupts() -> Iterator[list[int]]:
    """Yields a list that records the first Ctrl-C. A second one raises `KeyboardInterrupt` as usual.

    The caller can then stop at the end of a round, which leaves the KV caches usable.
    """
    caught: list[int] = []

    def note(number: int, _: object) -> None:
        if caught:
            raise KeyboardInterrupt
        caught.append(number)

    with handling_signals([signal.SIGINT], note):
        yield caught


def _show_reply(conversation: Conversation, text: str, console: Console) -> Result | None:
    """Draws the reply as Markdown. Returns its result, or None if Ctrl-C stopped it."""
    with (
        suppress(KeyboardInterrupt),
        _deferred_interrupts() as interrupts,
        MarkdownStream(console) as screen,
        closing(conversation.reply(text)) as pieces,
    ):
        for piece in pieces:
            screen.write(piece.text)
            if piece.result or interrupts:
                return piece.result
    return None


def _print_reply(conversation: Conversation, text: str) -> Result | None:
    """Prints the reply as plain text, and returns its result."""
    result = None
    for piece in conversation.reply(text):
        print(printable(piece.text) if sys.stdout.isatty() else piece.text, end="", flush=True)
        result = piece.result
    print(flush=True)
    return result


def run_chat(conversation: Conversation, summarise: Callable[[Result], str]) -> None:
    """Answers messages until the input ends or the user leaves. `summarise` words the line after a reply."""
    console = Console()
    notes = Console(stderr=True, style="dim", markup=False, highlight=False, soft_wrap=True)
    interactive = sys.stdin is not None and sys.stdin.isatty() and sys.stdout.isatty()
    if interactive:
        notes.print(_HELP)
    for text in _typed_messages() if interactive else _piped_messages():
        command = text.strip()
        if command in ("/exit", "/quit"):
            return
        if command == "/clear":
            conversation.turns.clear()
        elif command == "/help":
            notes.print(_HELP)
        elif command and not interactive:
            if result := _print_reply(conversation, text):
                notes.print(summarise(result))
        elif command:
            try:
                result = _show_reply(conversation, text, console)
                notes.print(summarise(result) if result else "Stopped.")
            except Eagle3Error as error:  # A message that is too long must not end the conversation.
                notes.print(f"Error: {error}", style="not dim")
