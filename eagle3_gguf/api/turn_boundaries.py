"""Finds the user's turns in a chat's prompt, which is where a recurrent model's state is checkpointed."""

from collections.abc import Sequence

from eagle3_gguf.api.openai.requests import ChatRequest, Message
from eagle3_gguf.decoding.sequence import TokenSequence, common_prefix_length
from eagle3_gguf.text.prompter import Prompter

_SEARCHED_CHARACTERS = 256  # A message is found in the prompt by this many of its first and last characters.


def add_turn_boundaries(
    sequences: Sequence[TokenSequence], request: ChatRequest, prompt: str, prompter: Prompter
) -> None:
    """Sets the sequences' `turn_boundaries`, if they will be used. `prompt` is the chat's rendered text."""
    if not (sequences[0].is_recurrent and request.cache_prompt):
        return
    boundaries = [
        common_prefix_length(prompter.tokenize_rendered(prompt[:offset]), sequences[0].tokens)
        for offset in _turn_offsets(request.messages, prompt)
    ]
    for sequence in sequences:
        sequence.turn_boundaries = boundaries


def _turn_offsets(messages: Sequence[Message], prompt: str) -> list[int]:
    """Returns the offsets in the prompt at which the first and last user turns begin, and the last one ends.

    A turn that the template has rewritten is not found, and is left out.
    """
    starts, searched, end = [], 0, 0
    for message in messages:
        texts = [text.strip() for text in message.texts if text.strip()]
        if not texts:
            continue
        first, last = texts[0][:_SEARCHED_CHARACTERS], texts[-1][-_SEARCHED_CHARACTERS:]
        if (start := prompt.find(first, searched)) < 0:
            continue
        found = prompt.find(last, start + sum(map(len, texts)) - len(last))
        searched = found + len(last) if found >= 0 else start + len(first)
        if message.role == "user":
            starts.append(start)
            end = searched
    return sorted({starts[0], starts[-1], end}) if starts else []
