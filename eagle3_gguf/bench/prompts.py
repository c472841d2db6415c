"""The bundled benchmark prompts."""

from pathlib import Path

from eagle3_gguf.prompt_files import Case, read_prompts

__all__ = ["BUNDLED_PROMPTS", "EDIT_PROMPTS", "Case", "read_prompts"]

BUNDLED_PROMPTS = Path(__file__).parents[1] / "data" / "bench-prompts.jsonl"
EDIT_PROMPTS = BUNDLED_PROMPTS.with_name("edit-prompts.jsonl")
