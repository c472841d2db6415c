"""This module looks for a better chat template.

A drafter has learned only what its target writes when it is prompted in the right format.
"""

from dataclasses import dataclass

from eagle3_convert.errors import Eagle3Error
from eagle3_gguf.llama.chat_template import CHATML
from eagle3_gguf.text.prompter import Prompter


@dataclass(frozen=True)
class OtherTemplate:
    """A chat template to try, with the advice to give if it does better."""

    prompter: Prompter
    remedy: str


def _control_tokens(prompter: Prompter) -> set[int]:
    try:
        return {token for token in prompter.tokenize("Hello") if not prompter.model.piece(token)}
    except Eagle3Error:
        return set()


def other_template(current: Prompter) -> OtherTemplate | None:
    """Returns a template that uses control tokens which the current one lacks, if there is one.

    The candidates are the model's own template, if another is in use, and then ChatML.
    """
    model, size = current.model, current.context_size
    own = Prompter(model, size)
    if own.template.source != current.template.source and _control_tokens(own) - _control_tokens(current):
        return OtherTemplate(own, "Leave out --chat-template-file, so that the model's own is used.")
    chatml = Prompter(model, size, CHATML)
    if len(_control_tokens(chatml) - _control_tokens(current)) > 1:
        return OtherTemplate(
            chatml, "Pass --chat-template-file with the model's real template, or a file that says chatml."
        )
    return None
