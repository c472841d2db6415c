"""Reads a chat's messages and shows its replies, in a terminal or over pipes."""

import signal
import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress

from prompt_toolkit import PromptSession
from prompt_toolkit.key_binding import KeyBindings
from rich.console import Console

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.files.inputs import read_stream
from eagle3_gguf.cli.plain_answer import ReasoningPrinter, print_answer, printable
from eagle3_gguf.cli.terminal_chat.commands import Leave, interpret
from eagle3_gguf.cli.terminal_chat.conversation import Conversation
from eagle3_gguf.cli.terminal_chat.markdown_stream import MarkdownStream
from eagle3_gguf.process.signals import handling_signals
from eagle3_gguf.process.terminal_echo import no_echo
from eagle3_gguf.results import Piece, Result

_GREETING = "Type a message, or /help for the commands. Ctrl-C stops a reply, and /bye or Ctrl-D leaves."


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


def _show_reply(reply: Generator[Piece, None, None], console: Console) -> Result | None:
    """Draws the reasoning, and then the answer as Markdown. Returns None if Ctrl-C stopped it."""
    with (
        suppress(KeyboardInterrupt),
        _deferred_interrupts() as interrupts,
        no_echo(),
        closing(ReasoningPrinter(sys.stdout)) as reasoning,
        ExitStack() as stack,
        closing(reply) as pieces,
    ):
        screen = None
        for piece in pieces:
            reasoning.write(piece.reasoning)
            if piece.text:
                reasoning.close()
                screen = screen or stack.enter_context(MarkdownStream(console))
                screen.write(piece.text)
            if piece.result or interrupts:
                return piece.result
    return None


def run_chat(conversation: Conversation, summarise: Callable[[Result], str]) -> None:
    """Answers messages until the input ends or the user leaves. `summarise` words the line after a reply."""
    console = Console()
    notes = Console(stderr=True, style="dim", markup=False, highlight=False, soft_wrap=True, emoji=False)
    interactive = sys.stdin is not None and sys.stdin.isatty() and sys.stdout.isatty()
    if interactive:
        notes.print(_GREETING)
    for text in _typed_messages() if interactive else _piped_messages():
        try:
            outcome = interpret(text, conversation)
            if isinstance(outcome, Leave):
                return
            if isinstance(outcome, str):
                notes.print(printable(outcome))
            elif outcome is not None:
                if interactive:
                    result = _show_reply(outcome, console)
                else:
                    result = print_answer(outcome, clean=sys.stdout.isatty())
                notes.print(summarise(result) if result else "Stopped.")
        except Eagle3Error as error:
            if not interactive:
                raise
            # A wrong command, or a message that is too long, must not end the conversation.
            notes.print(printable(f"Error: {error}"), style="not dim")
