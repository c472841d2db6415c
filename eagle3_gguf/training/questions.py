"""This module supplies the prompts for collecting: those of a file, or ones that the target writes itself."""

import itertools
import logging
import random
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import date

from eagle3_convert.errors import Eagle3Error
from eagle3_gguf.llama.chat_template import date_variables
from eagle3_gguf.text.prompt_files import PromptCase
from eagle3_gguf.text.prompter import Prompter, PromptTooLongError
from eagle3_gguf.training.samples import prompt_key

MAX_QUESTION = 96  # the most tokens that the target may add to an opening
_MARK = "§§§"
# Some templates print the date, and a prompt must be the same one when a run resumes the next day.
_DAY = date(2026, 1, 15)
_FIXED_DATE = {"strftime_now": _DAY.strftime, **date_variables(_DAY)}
_OPENINGS = (
    "What", "What is", "What are", "Why", "How", "How do I", "How many", "Who", "When did", "Where", "Which",
    "Can you", "Could you", "Please", "I", "I need", "I'm", "My", "We", "Explain", "Describe", "Compare",
    "List", "Give me", "Suggest", "Write a", "Write a story", "Write an email", "Write a function",
    "Write a Python", "Create", "Solve", "Calculate", "If", "A", "Imagine", "Tell me about", "Fix this code:",
    "Summarize this text:", "Rewrite the following:", "Translate into English:", "Read this and answer:",
)  # fmt: skip

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Question:
    """A prompt for the target to answer, or the start of one for it to complete."""

    key: int  # a hash that identifies the prompt across runs
    tokens: list[int]
    # If this is not empty, the target first finishes the user's turn, and these tokens then open the
    # assistant's.
    closing: list[int] = field(default_factory=list)

    @property
    def longest(self) -> int:
        """The most tokens that the finished prompt can have."""
        return len(self.tokens) + (MAX_QUESTION + len(self.closing) if self.closing else 0)


def from_cases(
    prompter: Prompter, cases: Sequence[PromptCase], longest: int, seed: int, answered: Container[int]
) -> Iterator[Question]:
    """Yields the distinct prompts that fit in `longest` tokens and whose keys are not in `answered`.

    They are shuffled, since a budget may end them early and files are often sorted by subject.
    """
    seen: set[int] = set()
    refusals: list[str] = []
    warned = False
    for case in random.Random(seed).sample(cases, len(cases)):
        try:
            tokens = _fitting_tokens(prompter, case, longest)
        except Eagle3Error as error:
            refusals.append(f"{case.origin}: {error}")
            continue
        if refusals and not warned:
            warned = True
            logger.warning("Prompts that cannot be used are skipped, such as %s", refusals[0])
        if (key := prompt_key(tokens)) not in seen:
            seen.add(key)
            if key not in answered:
                yield Question(key, tokens)
    if not seen:
        raise Eagle3Error(f"None of the prompts can be used. {refusals[0]}")
    if refusals:
        logger.warning(
            "Skipped %d of %d prompts.%s", len(refusals), len(cases), "" if warned else f" {refusals[0]}"
        )


def _fitting_tokens(prompter: Prompter, case: PromptCase, longest: int) -> list[int]:
    """Tokenizes as many turns as fit, ending with one of the user's. The target writes its own answer."""
    turns = [{"role": "user", "content": case.prompt}] if isinstance(case.prompt, str) else case.prompt
    ends = [end for end, turn in enumerate(turns, 1) if isinstance(turn, dict) and turn.get("role") == "user"]
    if not ends:
        raise Eagle3Error("It has no message from the user. Add one.")
    fitting: list[int] = []
    for end in ends:
        try:
            tokens = prompter.tokenize_rendered(prompter.template.render(turns[:end], _FIXED_DATE))
        except PromptTooLongError:
            break
        if len(tokens) > longest:
            break
        fitting = tokens
    if not fitting:
        raise Eagle3Error(f"It has over {longest} tokens. Raise -c, or lower -n.")
    return fitting


def invented(prompter: Prompter, longest: int, seed: int, answered: Container[int]) -> Iterator[Question]:
    """Yields, without end, the starts of user turns for the target to complete.

    A chat model that is shown the start of a user's turn continues it with a likely question.
    """
    parts = prompter.template.render([{"role": "user", "content": _MARK}], _FIXED_DATE).split(_MARK)
    if len(parts) != 2:
        raise Eagle3Error("This chat template alters or repeats the user's text. Give --prompts.")
    before, after = parts
    closing = prompter.split(after or "\n")
    openings = [prompter.tokenize_rendered(before + opening) for opening in _OPENINGS]
    if (needed := max(Question(0, tokens, closing).longest for tokens in openings)) > longest:
        raise Eagle3Error(
            f"The target needs {needed} tokens to write a question, and -c less -n leaves {longest}. "
            "Raise -c, or give --prompts."
        )
    for number, tokens in enumerate(itertools.cycle(openings)):
        if (key := prompt_key([seed >> 1, number, *tokens])) not in answered:
            yield Question(key, tokens, closing)
