"""Writes and reads the files of `/save` and `/load`, which hold OpenAI's list of messages."""

import json
import os
from pathlib import Path
from typing import Any

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.files.inputs import parse_json, read_text
from eagle3_convert.files.outputs import atomic_output
from eagle3_gguf.cli.terminal_chat.conversation import Conversation

_FIELDS = ("role", "content", "reasoning_content")


def _path(command: str, text: str) -> Path:
    """Returns the file that a command names. A terminal quotes the name of a file that is dropped on it."""
    if not (name := text[1:-1] if text[:1] == text[-1:] and text[:1] in "'\"" else text):
        raise Eagle3Error(f"{command} needs a file, as in {command} chat.json.")
    if "\0" in name:
        raise Eagle3Error("A file's name cannot hold a NUL character. Give another name.")
    return Path(os.path.expanduser(name))


def _is_message(item: Any, *, is_first: bool) -> bool:
    return (
        isinstance(item, dict)
        and item.get("role") in ("user", "assistant", *(("system",) if is_first else ()))
        and isinstance(item.get("content"), str)
        and isinstance(item.get("reasoning_content") or "", str)
    )


def _read(path: Path) -> list[dict[str, str]]:
    saved = parse_json(read_text(path), path)
    messages = saved.get("messages") if isinstance(saved, dict) else saved
    if not isinstance(messages, list):
        raise Eagle3Error(f"{path} holds no list of messages. Give a file that /save wrote.")
    for number, item in enumerate(messages, 1):
        if not _is_message(item, is_first=number == 1):
            raise Eagle3Error(
                f"Message {number} of {path} is not text from the user or the assistant, nor a system "
                "message at the start. Correct or remove it."
            )
    return [{key: item[key] for key in _FIELDS if item.get(key) is not None} for item in messages]


def _holds_only_a_conversation(path: Path) -> bool:
    """Tells whether /save could have written a file. /load also reads files that hold more than that."""
    try:
        return bool(parse_json(read_text(path), path) == {"messages": _read(path)})
    except Eagle3Error:
        return False


def save(conversation: Conversation, text: str) -> str:
    """Writes the conversation, and returns a note. It replaces no file but a saved conversation."""
    path = _path("/save", text)
    if os.path.isdir(path):
        raise Eagle3Error(f"{path} is a folder. Name a file, as in /save {path / 'chat.json'}.")
    if os.path.isfile(path) and path.stat().st_size and not _holds_only_a_conversation(path):
        raise Eagle3Error(f"{path} exists, and is not a saved conversation. Give another name.")
    system = [] if conversation.system is None else [{"role": "system", "content": conversation.system}]
    saved = json.dumps({"messages": system + conversation.turns}, ensure_ascii=False, indent=2)
    with atomic_output(path) as partial:
        partial.write_text(saved + "\n", encoding="utf-8", errors="replace")
    return f"Saved {len(conversation.turns)} messages to {path}."


def load(conversation: Conversation, text: str) -> str:
    """Replaces the conversation and its system message with those in a file, and returns a note."""
    messages = _read(path := _path("/load", text))
    conversation.system = messages.pop(0)["content"] if messages and messages[0]["role"] == "system" else None
    conversation.turns = messages
    return f"Loaded {len(messages)} messages from {path}."
