"""Benchmark prompts, from JSON Lines or plain text."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.inputs import parse_json_object, read_text

BUNDLED_PROMPTS = Path(__file__).parents[1] / "data" / "bench-prompts.jsonl"
EDIT_PROMPTS = BUNDLED_PROMPTS.with_name("edit-prompts.jsonl")

# Spec-Bench counts these MT-Bench categories as one task.
_MT_BENCH = ("writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem", "humanities")
_UNNAMED_TASK = "prompts"


@dataclass(frozen=True)
class Case:
    task: str
    prompt: str | list[Any]  # text or messages
    origin: str  # for messages


def read_prompts(path: Path) -> list[Case]:
    # Not splitlines: JSON strings may hold the other characters that it splits at.
    lines = [
        (number, line.strip()) for number, line in enumerate(read_text(path).split("\n"), 1) if line.strip()
    ]
    if not lines:
        raise Eagle3Error(f"{path} has no prompts. Write one on each line.")
    is_json = path.suffix.lower() in (".jsonl", ".json") or lines[0][1].startswith('{"')
    parse = _parse_json if is_json else lambda line, origin: Case(_UNNAMED_TASK, line, origin)
    return [parse(line, f"Line {number} of {path}") for number, line in lines]


def _parse_json(line: str, origin: str) -> Case:
    row = parse_json_object(line, origin)
    task = str(row.get("task") or row.get("category") or _UNNAMED_TASK)
    prompt = row.get("prompt") or row.get("messages")
    if not prompt and isinstance(turns := row.get("turns"), list) and turns:
        prompt, task = turns[0], "chat" if task in _MT_BENCH else task
    if not prompt or not isinstance(prompt, str | list):
        raise Eagle3Error(f'{origin} has no prompt. Give it a "prompt", "messages" or "turns".')
    return Case(task, prompt, origin)
