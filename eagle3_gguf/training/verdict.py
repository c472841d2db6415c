"""This module is the last stage: it times a new drafter against the default, and keeps it if it wins."""

import itertools
import logging
import shlex
from collections.abc import Container, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from eagle3_convert.errors import Eagle3Error
from eagle3_gguf.engine import Engine
from eagle3_gguf.loading.default_comparison import MAX_PROMPTS, TooFewAnswersError, compare_with_default
from eagle3_gguf.loading.speed_comparison import SpeedComparison, describe_figures
from eagle3_gguf.models.trained import keep_trained_drafter
from eagle3_gguf.process.muting import muted
from eagle3_gguf.text.prompt_files import PromptCase
from eagle3_gguf.text.prompter import Prompter
from eagle3_gguf.training import questions
from eagle3_gguf.training.recipe import Recipe

_ENOUGH_OWN_PROMPTS = 8


@dataclass(frozen=True)
class Verdict:
    """Says how a new drafter compares with the default, and whether it has become the default."""

    comparison: SpeedComparison | None = None
    kept_as: Path | None = None  # the copy that later runs find
    problem: str | None = None  # why it was not measured, or not kept although it won
    can_retry: bool = False  # whether the same command may get past the problem

    def as_json(self) -> dict[str, Any]:
        measured = self.comparison.as_json() if self.comparison else {"outcome": "not measured"}
        return measured | {"kept_as": self.kept_as and str(self.kept_as), "problem": self.problem}

    def describe(self, target: str, drafter: Path) -> str:
        """Returns the lines that end a run. `target` is the model argument."""
        retry = " The same command measures it again, with no more training." if self.can_retry else ""
        if self.comparison is None:
            command = shlex.join(["eagle3-gguf", "check", "-m", target, "-md", str(drafter)])
            return (
                f"Verdict: not measured; not used. {self.problem}{retry}\n"
                f"The drafter is saved. This compares it with the default: {command}"
            )
        speedup, figures = self.comparison.speedup, describe_figures(self.comparison.as_json())
        if self.comparison.outcome != "faster":
            return (
                f"Verdict: no gain; not used. It ran at {speedup:.2f}x the default's speed ({figures}).\n"
                f"The default is still {self.comparison.default}. More answers make a better drafter: raise "
                "--collect-minutes and --fit-minutes, add prompts if they ran out, and choose another -o."
            )
        won = f"Verdict: {speedup:.2f}x faster than the default ({figures})."
        if self.kept_as is None:
            command = shlex.join(["eagle3-gguf", "chat", "-m", target, "-md", str(drafter)])
            return f"{won}\nIt could not be made the default. {self.problem}{retry}\nUse it with: {command}"
        return (
            f"{won}\nIt is now this model's default drafter. To stop using it, delete {self.kept_as}\n"
            f"Use it with: {shlex.join(['eagle3-gguf', 'chat', '-m', target])}"
        )


@dataclass(frozen=True)
class HeldOutPrompts:
    """The prompts that a drafter was not trained on: the user's own, and spare ones if those are few."""

    cases: Sequence[PromptCase]
    spare: Sequence[PromptCase]
    trained_keys: Container[int]
    recipe: Recipe

    def tokenize(self, prompter: Prompter) -> list[list[int]]:
        """Returns the prompts as collecting tokenizes them, which is what their keys are hashes of."""
        own = self._unseen(prompter, self.cases)
        if len(own) >= _ENOUGH_OWN_PROMPTS:
            return own
        return own + [each for each in self._unseen(prompter, self.spare) if each not in own]

    def _unseen(self, prompter: Prompter, cases: Sequence[PromptCase]) -> list[list[int]]:
        longest = prompter.context_size - self.recipe.max_tokens
        if cases:
            # Collecting has already reported the prompts that cannot be used.
            with muted(questions.__name__, up_to=logging.WARNING), suppress(Eagle3Error):
                unseen = questions.from_cases(prompter, cases, longest, self.recipe.seed, self.trained_keys)
                return [each.tokens for each in itertools.islice(unseen, MAX_PROMPTS)]
        return []


def judge(target_file: Path, arguments: dict[str, Any], prompts: HeldOutPrompts, seconds: float) -> Verdict:
    """Measures the drafter in `arguments`, which are those of `Engine`. A failure becomes the verdict."""
    if not seconds:
        return Verdict(problem="--measure-minutes is 0.")
    try:
        comparison = compare_with_default(
            Engine, arguments, lambda engine: prompts.tokenize(engine.prompter), seconds
        )
    except TooFewAnswersError as error:
        return Verdict(problem=str(error))
    except (Eagle3Error, OSError) as error:
        return Verdict(problem=str(error), can_retry=True)
    except MemoryError:
        return Verdict(problem="The memory ran out. Close other programs.", can_retry=True)
    assert comparison is not None  # A file that has just been written is not the default.
    return decide(comparison, target_file, arguments["draft"])


def decide(comparison: SpeedComparison, target_file: Path, drafter: Path) -> Verdict:
    """Makes the drafter its target's default if it is clearly faster, and otherwise changes nothing."""
    if comparison.outcome != "faster":
        return Verdict(comparison)
    try:
        return Verdict(comparison, keep_trained_drafter(target_file, drafter))
    except Eagle3Error as error:
        return Verdict(comparison, problem=str(error), can_retry=True)
