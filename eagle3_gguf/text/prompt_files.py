"""Reads a file of prompts: plain text with one on each line, JSON Lines, or one JSON array.

A `.json` or `.jsonl` file must be JSON. Any other file is JSON if it parses as JSON and its first row is an
object with a prompt, or an array of messages. Otherwise it is plain text.
"""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.files.inputs import MAX_TEXT_BYTES, MIB, parse_json, read_text

MAX_TRAINING_BYTES = 256 * MIB

_JSON_SUFFIXES = (".json", ".jsonl")
_PROMPT_KEYS = ("prompt", "messages", "conversations", "text")
_UNNAMED_TASK = "prompts"
# Spec-Bench counts these MT-Bench categories as one task.
_MT_BENCH = ("writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem", "humanities")
# Data sets use these names for the roles that chat templates know.
_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "model": "assistant",
    "developer": "system",
}

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PromptCase:
    """One prompt of a file, as text or as messages.

    `task` groups prompts in reports. `origin` names the prompt in error messages, as in "Line 3 of a.jsonl".
    """

    task: str
    prompt: str | list[Any]
    origin: str


class _Row(NamedTuple):
    """A line of text or a JSON value, and its place in the file."""

    value: Any
    origin: str


def read_prompts(path: Path, limit: int = MAX_TEXT_BYTES) -> list[PromptCase]:
    """Returns the file's prompts in order, and refuses a file that has none. `limit` is in bytes."""
    text = read_text(path, limit).replace("\r", "\n")
    if not text.strip():
        rows = []
    elif path.suffix.lower() in _JSON_SUFFIXES:
        rows = _json_rows(text, path)
    else:
        rows = _json_or_text_rows(text, path)
    if not rows:
        raise Eagle3Error(f"{path} has no prompts. Write one on each line.")
    return [_case(*row) for row in rows]


def _lines(text: str, path: Path) -> Iterator[_Row]:
    """Yields the lines that are not blank. Each keeps its indent, as spaces, so that columns stay right."""
    # `splitlines` would also split at characters that a JSON string may hold, such as U+2028.
    for number, line in enumerate(text.split("\n"), 1):
        if content := line.strip():
            yield _Row(content.rjust(len(line.rstrip())), f"Line {number} of {path}")


def _json_rows(text: str, path: Path) -> list[_Row]:
    """Returns the rows of one JSON document, or else those of JSON Lines."""
    try:
        document = parse_json(text, path)
    except Eagle3Error:
        if path.suffix.lower() == ".json" and not _is_json(next(_lines(text, path))):
            raise  # This is a broken document, so its own error has the right line and column.
        return [_Row(parse_json(*line), line.origin) for line in _lines(text, path)]
    if isinstance(document, list) and not _is_conversation(document):
        return [_Row(item, f"Item {number} of {path}") for number, item in enumerate(document, 1)]
    return [_Row(document, next(_lines(text, path)).origin)]


def _json_or_text_rows(text: str, path: Path) -> list[_Row]:
    """Returns the rows of a file whose suffix does not name its format."""
    with suppress(Eagle3Error):
        rows = _json_rows(text, path)
        if rows and (_has_prompt_key(rows[0].value) or _is_conversation(rows[0].value)):
            return rows
    # Damaged JSON must not become prompts unnoticed.
    if "".join(text.lstrip()[:64].split()).startswith(('{"', '[{"')):
        logger.warning(
            "%s starts like JSON but is not JSON that holds prompts, so each line is read as a prompt. "
            "If it is meant as JSON, name it .json or .jsonl to see the error.",
            path,
        )
    return [_Row(line.value.strip(), line.origin) for line in _lines(text, path)]


def _is_json(line: _Row) -> bool:
    try:
        parse_json(*line)
    except Eagle3Error:
        return False
    return True


def _is_conversation(value: Any) -> bool:
    """Returns whether `value` is an array of messages, as opposed to an array of rows."""
    return isinstance(value, list) and bool(value) and all(map(_is_message, value))


def _is_message(item: Any) -> bool:
    return isinstance(item, dict) and ("role" in item or "from" in item) and not _has_prompt_key(item)


def _has_prompt_key(row: Any) -> bool:
    return isinstance(row, dict) and any(key in row for key in (*_PROMPT_KEYS, "turns"))


def _case(row: Any, origin: str) -> PromptCase:
    """Finds the task and the prompt in a row, which is an object or the prompt itself."""
    row = row if isinstance(row, dict) else {"prompt": row}
    task = str(row.get("task") or row.get("category") or _UNNAMED_TASK)
    prompt = next(filter(None, map(row.get, _PROMPT_KEYS)), None)
    if not prompt and isinstance(turns := row.get("turns"), list) and turns:
        prompt, task = turns[0], "chat" if task in _MT_BENCH else task
    if not prompt and row.get("conversations") == []:
        # ShareGPT's dumps hold some empty conversations, which training skips.
        return PromptCase(task, [], origin)
    if not prompt or not isinstance(prompt, str | list):
        raise Eagle3Error(
            f'{origin} has no prompt. Give it a "prompt", "messages", "conversations" or "turns".'
        )
    return PromptCase(
        task, prompt if isinstance(prompt, str) else [_message(each) for each in prompt], origin
    )


def _message(turn: Any) -> Any:
    """Turns a ShareGPT or OpenAI message into one with a `role` and text `content`.

    A message that is not valid is left for the chat template to refuse.
    """
    if not isinstance(turn, dict):
        return turn
    role, content = turn.get("role", turn.get("from")), turn.get("content", turn.get("value"))
    if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
        content = "\n".join(str(part["text"]) for part in content)
    elif content is None and turn.get("tool_calls"):
        content = ""
    others = {key: value for key, value in turn.items() if key not in ("from", "value")}
    return others | {"role": _ROLES.get(str(role), role), "content": content}
