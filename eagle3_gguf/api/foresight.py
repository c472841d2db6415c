"""Tells a request's sequences what their tokens do not show: likely answers, and where user turns lie."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from eagle3_convert.files.text import valid_text
from eagle3_gguf.api.openai.requests import ChatRequest, GenerationRequest, Message
from eagle3_gguf.decoding.sequence import TokenSequence, common_prefix_length
from eagle3_gguf.text.prompter import Prompter

# Each kind of hint is cut to this many characters for each token of the context, before it is tokenized.
_CHARACTERS_PER_TOKEN = 4
_MAX_HINT_CHARACTERS = 1 << 16
_PROMPT_END = 8  # A prediction is looked up after this many of the prompt's last tokens.
_MAX_NESTING = 8
_SEARCHED_CHARACTERS = 256  # A message is found in the prompt by this many of its first and last characters.


def add_foresight(
    sequences: Sequence[TokenSequence], request: GenerationRequest, prompt: str | None, prompter: Prompter
) -> None:
    """Sets the sequences' `hints` and `turn_boundaries`. `prompt` is the rendered text of a chat."""
    limit = min(_CHARACTERS_PER_TOKEN * prompter.context_size, _MAX_HINT_CHARACTERS)
    predicted = prompter.split(valid_text(request.prediction.text[:limit])) if request.prediction else []
    spellings: list[int] = []
    boundaries: list[int] = []
    if isinstance(request, ChatRequest) and prompt is not None:
        if request.tools:
            spellings = prompter.split(valid_text(_joined(_call_spellings(request), limit)))
        if sequences[0].is_recurrent and request.cache_prompt:
            boundaries = [
                common_prefix_length(prompter.tokenize_rendered(prompt[:offset]), sequences[0].tokens)
                for offset in _turn_offsets(request.messages, prompt)
            ]
    for sequence in sequences:
        sequence.hints = spellings + sequence.tokens[-_PROMPT_END:] + predicted if predicted else spellings
        sequence.turn_boundaries = boundaries


def _joined(texts: Iterator[str], limit: int) -> str:
    """Joins the first `limit` characters of the texts."""
    parts = []
    while limit > 0 and (text := next(texts, None)) is not None:
        parts.append(text[:limit])
        limit -= len(text) + 1
    return "\n".join(parts)


def _texts_of(message: Message) -> list[str]:
    content = message.content or ""
    return [content] if isinstance(content, str) else [part.text for part in content]


def _call_spellings(request: ChatRequest) -> Iterator[str]:
    """Yields text that a call may copy and that the prompt spells otherwise, the most useful first.

    That is an empty call of each tool, and then each message with JSON's escapes added or removed.
    """
    for tool in request.tools:
        properties = tool.function.parameters.get("properties")
        arguments = dict.fromkeys(properties if isinstance(properties, dict) else (), "")
        yield json.dumps({"name": tool.function.name, "arguments": arguments}, ensure_ascii=False)
    for message in reversed(request.messages):
        for text in _texts_of(message) if message.role in ("user", "tool", "function") else ():
            strings = None
            with suppress(ValueError, RecursionError):
                strings = [each for each in _strings_in(json.loads(text)) if _escaped(each)]
            yield from filter(None, [_escaped(text)] if strings is None else strings)


def _escaped(text: str) -> str | None:
    """Returns the text as a JSON string, or None if that needs no escapes."""
    spelled = json.dumps(text, ensure_ascii=False)
    return None if spelled[1:-1] == text else spelled


def _strings_in(value: Any, depth: int = 0) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list) and depth < _MAX_NESTING:
        for each in value.values() if isinstance(value, dict) else value:
            yield from _strings_in(each, depth + 1)


def _turn_offsets(messages: Sequence[Message], prompt: str) -> list[int]:
    """Returns the offsets in the prompt at which the first and last user turns begin, and the last one ends.

    A turn that the template has rewritten is not found, and is left out.
    """
    starts, searched, end = [], 0, 0
    for message in messages:
        texts = [text.strip() for text in _texts_of(message) if text.strip()]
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
