"""Collects text that an answer is likely to copy and that is not in its prompt, for the lookup to draft."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from eagle3_convert.files.text import valid_text
from eagle3_gguf.api.openai.requests import ChatRequest, GenerationRequest
from eagle3_gguf.decoding.sequence import TokenSequence
from eagle3_gguf.text.prompter import Prompter

# Each kind of hint is cut to this many characters for each token of the context, before it is tokenized.
_CHARACTERS_PER_TOKEN = 4
_MAX_HINT_CHARACTERS = 1 << 16
# This many of the prompt's last tokens are put before a prediction, so that the lookup finds its start.
_PROMPT_END = 8
_MAX_NESTING = 8


def add_lookup_hints(
    sequences: Sequence[TokenSequence], request: GenerationRequest, prompter: Prompter
) -> None:
    """Sets the sequences' `hints`, from the request's tools and its `prediction`."""
    limit = min(_CHARACTERS_PER_TOKEN * prompter.context_size, _MAX_HINT_CHARACTERS)
    predicted = prompter.split(valid_text(request.prediction.text[:limit])) if request.prediction else []
    for_calls: list[int] = []
    if isinstance(request, ChatRequest) and request.tools:
        for_calls = prompter.split(valid_text(_joined(_tool_call_hints(request), limit)))
    for sequence in sequences:
        sequence.hints = for_calls + sequence.tokens[-_PROMPT_END:] + predicted if predicted else for_calls


def _joined(texts: Iterator[str], limit: int) -> str:
    """Joins the first `limit` characters of the texts."""
    parts = []
    while limit > 0 and (text := next(texts, None)) is not None:
        parts.append(text[:limit])
        limit -= len(text) + 1
    return "\n".join(parts)


def _tool_call_hints(request: ChatRequest) -> Iterator[str]:
    """Yields text that a tool call may copy but that the prompt spells differently, the most useful first.

    That is an empty call of each tool, and then each message with JSON's escapes added or removed.
    """
    for tool in request.tools:
        properties = tool.function.parameters.get("properties")
        arguments = dict.fromkeys(properties if isinstance(properties, dict) else (), "")
        yield json.dumps({"name": tool.function.name, "arguments": arguments}, ensure_ascii=False)
    for message in reversed(request.messages):
        for text in message.texts if message.role in ("user", "tool", "function") else ():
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
