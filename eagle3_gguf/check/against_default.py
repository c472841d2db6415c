"""This module times a drafter against the one that its target gets with no -md."""

from typing import Any

from eagle3_convert.errors import Eagle3Error
from eagle3_gguf.check.run import MAX_CASES, interleave_tasks
from eagle3_gguf.engine import Engine
from eagle3_gguf.loading.default_comparison import MAX_PROMPTS, compare_with_default
from eagle3_gguf.models.defaults import target_argument
from eagle3_gguf.text.prompt_files import PromptCase

_SECONDS = 30


def time_against_default(arguments: dict[str, Any], cases: list[PromptCase]) -> dict[str, Any] | None:
    """Returns the comparison as a JSON object, or None if the drafter is the default.

    `arguments` are those of `Engine`. A failure is reported in the object, so that no other finding is lost.
    """
    if arguments["draft"] is None:
        return None

    def tokenize(engine: Engine) -> list[list[int]]:
        return [engine.tokenize(case.prompt) for case in interleave_tasks(cases[:MAX_CASES])[:MAX_PROMPTS]]

    arguments = arguments | {"model": target_argument(arguments["model"], arguments["draft"])}
    try:
        comparison = compare_with_default(Engine, arguments, tokenize, _SECONDS)
    except Eagle3Error as error:
        return {"outcome": "not measured", "problem": str(error)}
    return comparison.as_json() if comparison else None
