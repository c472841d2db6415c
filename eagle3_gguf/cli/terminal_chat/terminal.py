"""A conversation in a terminal, or over pipes."""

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
from eagle3_gguf.results import Result

_HELP = "Ctrl-C stops a reply, Alt-Enter starts a new line, /clear starts over, and /exit or Ctrl-D leaves."


def _typed_messages() -> Iterator[str]:
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    session: PromptSession[str] = PromptSession("> ", key_bindings=keys)
    while True:
        try:
            yield session.prompt()
        except KeyboardInterrupt:  # as in a shell, it only drops the line
            continue
        except EOFError:
            return


def _piped_messages() -> Iterator[str]:
    if sys.stdin is not None:
        yield from read_stream(sys.stdin.buffer, "Standard input").split("\n")


@contextmanager
def _polite_interrupts() -> Iterator[list[int]]:
    """The first Ctrl-C waits for the round's end, which keeps the caches usable. A second one does not."""
    caught: list[int] = []

    def note(number: int, _: object) -> None:
        if caught:
            raise KeyboardInterrupt
        caught.append(number)

    previous = signal.signal(signal.SIGINT, note)
    try:
        yield caught
    finally:
        signal.signal(signal.SIGINT, previous)


def _show_reply(conversation: Conversation, text: str, console: Console) -> Result | None:
    """None if it was stopped."""
    with (
        suppress(KeyboardInterrupt),
        _polite_interrupts() as interrupts,
        MarkdownStream(console) as screen,
        closing(conversation.reply(text)) as pieces,
    ):
        for piece in pieces:
            screen.write(piece.text)
            if piece.result or interrupts:
                return piece.result
    return None


def _print_reply(conversation: Conversation, text: str) -> Result | None:
    result = None
    for piece in conversation.reply(text):
        print(printable(piece.text) if sys.stdout.isatty() else piece.text, end="", flush=True)
        result = piece.result
    print(flush=True)
    return result


def run_chat(conversation: Conversation, summarise: Callable[[Result], str]) -> None:
    console, notes = (
        Console(),
        Console(stderr=True, style="dim", markup=False, highlight=False, soft_wrap=True),
    )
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
            except Eagle3Error as error:  # a message that is too long must not end the conversation
                notes.print(f"Error: {error}", style="not dim")
