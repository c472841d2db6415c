"""Prompts from a file: text with one on each line, JSON Lines, or one JSON array."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.files.inputs import MAX_TEXT_BYTES, MIB, parse_json_object, read_text

MAX_TRAINING_BYTES = 256 * MIB

# Spec-Bench counts these MT-Bench categories as one task.
_MT_BENCH = ("writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem", "humanities")
_UNNAMED_TASK = "prompts"
_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "model": "assistant",
    "developer": "system",
}


@dataclass(frozen=True)
class PromptCase:
    task: str
    prompt: str | list[Any]  # text or messages
    origin: str  # for messages


def read_prompts(path: Path, limit: int = MAX_TEXT_BYTES) -> list[PromptCase]:
    text, is_json = read_text(path, limit).replace("\r", "\n"), path.suffix.lower() in (".jsonl", ".json")
    if re.match(r"\s*\[" if is_json else r'\s*\[\s*\{\s*"', text):
        rows = parse_json_object(f'{{"rows": {text}}}', path)["rows"]
        cases = [_case(row, f"Item {number} of {path}") for number, row in enumerate(rows, 1)]
    else:
        # Not splitlines: JSON strings may hold the other characters that it splits at.
        lines = [
            (line.strip(), f"Line {at} of {path}")
            for at, line in enumerate(text.split("\n"), 1)
            if line.strip()
        ]
        is_json = is_json or bool(re.match(r'\s*\{"', text))
        cases = [
            _case(parse_json_object(line, origin) if is_json else line, origin) for line, origin in lines
        ]
    if not cases:
        raise Eagle3Error(f"{path} has no prompts. Write one on each line.")
    return cases


def _case(row: Any, origin: str) -> PromptCase:
    row = row if isinstance(row, dict) else {"prompt": row}
    task = str(row.get("task") or row.get("category") or _UNNAMED_TASK)
    prompt = next(filter(None, map(row.get, ("prompt", "messages", "conversations", "text"))), None)
    if not prompt and isinstance(turns := row.get("turns"), list) and turns:
        prompt, task = turns[0], "chat" if task in _MT_BENCH else task
    if not prompt and row.get("conversations") == []:  # ShareGPT's dumps have some, which training skips
        return PromptCase(task, [], origin)
    if not prompt or not isinstance(prompt, str | list):
        raise Eagle3Error(
            f'{origin} has no prompt. Give it a "prompt", "messages", "conversations" or "turns".'
        )
    return PromptCase(
        task, prompt if isinstance(prompt, str) else [_message(each) for each in prompt], origin
    )


def _message(turn: Any) -> Any:
    """From ShareGPT's spelling or OpenAI's. What is not valid is left for the chat template to refuse."""
    if not isinstance(turn, dict):
        return turn
    role, content = turn.get("role", turn.get("from")), turn.get("content", turn.get("value"))
    if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
        content = "\n".join(str(part["text"]) for part in content)
    elif content is None and turn.get("tool_calls"):
        content = ""
    others = {key: value for key, value in turn.items() if key not in ("from", "value")}
    return others | {"role": _ROLES.get(str(role), role), "content": content}
