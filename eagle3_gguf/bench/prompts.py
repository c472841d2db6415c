"""This module locates the bundled benchmark prompts."""

from pathlib import Path

BUNDLED_PROMPTS = Path(__file__).parents[1] / "data" / "bench-prompts.jsonl"
EDIT_PROMPTS = BUNDLED_PROMPTS.with_name("edit-prompts.jsonl")
