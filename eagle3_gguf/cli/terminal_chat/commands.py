"""Tells a chat's commands from its messages, and carries them out."""

import re
from collections.abc import Generator
from difflib import get_close_matches

from eagle3_convert.errors import Eagle3Error
from eagle3_gguf.cli.terminal_chat import saved_chat, settings
from eagle3_gguf.cli.terminal_chat.conversation import Conversation
from eagle3_gguf.results import Piece

HELP = """\
/regen           Write the last reply again.
/clear           Start over, with the same settings.
/save FILE       Save the conversation as JSON.
/load FILE       Go on with a saved conversation.
/set NAME VALUE  Change system, reasoning, temperature or another setting. /set alone lists them.
/bye             Leave, as /exit and Ctrl-D do.
Ctrl-C stops a reply, and Alt-Enter starts a new line. To send a line like /word, start it with a space."""

# A path such as /etc/hosts, or a comment such as // this, is a message.
_COMMAND = re.compile(r"(/[\w?-]*)(?:\s+(.*))?", re.DOTALL)
_WITHOUT_TEXT = ("/help", "/?", "/bye", "/exit", "/quit", "/clear", "/regen")
_WITH_TEXT = ("/save", "/load", "/set")


class Leave:
    """The outcome of a command that ends the chat."""


def interpret(line: str, conversation: Conversation) -> Generator[Piece, None, None] | str | Leave | None:
    """Acts on a line of input. Returns a reply to stream, a note to show, `Leave`, or None for nothing."""
    if not (found := _COMMAND.fullmatch(line.rstrip())):
        return conversation.reply(line) if line.strip() else None
    name, text = found[1].lower(), found[2] or ""
    if name in _WITHOUT_TEXT and text:
        raise Eagle3Error(f"{name} takes nothing after it. To send the line, start it with a space.")
    match name:
        case "/help" | "/?":
            return HELP
        case "/bye" | "/exit" | "/quit":
            return Leave()
        case "/clear":
            conversation.turns.clear()
            return None
        case "/regen":
            return conversation.regenerate()
        case "/save":
            return saved_chat.save(conversation, text)
        case "/load":
            return saved_chat.load(conversation, text)
        case "/set":
            return settings.change(conversation, text) if text else settings.describe(conversation)
    close = get_close_matches(name, _WITHOUT_TEXT + _WITH_TEXT, 1)
    raise Eagle3Error(
        f"{found[1]} is not a command, and was not sent. {f'Did you mean {close[0]}? ' if close else ''}"
        "/help lists the commands. To send the line, start it with a space."
    )
