"""Combines a request's response format, GBNF grammar, tools and reasoning into one grammar."""

import json
from dataclasses import replace

from eagle3_gguf.api.chat_prompt import Chat
from eagle3_gguf.api.openai.requests import GenerationRequest, RequestError
from eagle3_gguf.text.grammars.gbnf import add_gbnf
from eagle3_gguf.text.grammars.loosening import enforceable
from eagle3_gguf.text.grammars.rules import Rules, literal
from eagle3_gguf.text.grammars.schema import Schema, add_schema
from eagle3_gguf.text.reasoning import Reasoning
from eagle3_gguf.text.tools.call_format import TaggedFormat

MAX_TOOL_CHARACTERS = 1 << 19  # This limit is for the parameters of all the tools together.


def _schema_of(request: GenerationRequest) -> Schema | None:
    """Returns the JSON schema that the answer must fit, or None if the request does not ask for JSON."""
    wanted = request.response_format
    if wanted.type == "text" and request.json_schema is None:
        return None
    given = wanted.json_schema.body if wanted.json_schema else wanted.body
    return given or request.json_schema or {"type": "object"}


def grammar_of(request: GenerationRequest, chat: Chat | None) -> str | None:
    """Returns the grammar's source, or None if the answer is unconstrained.

    `chat` is None for a completion.
    """
    rules, schema = Rules(), _schema_of(request)
    reasoning, form = (chat.reasoning, chat.form) if chat else (Reasoning(), None)
    if request.grammar:
        if form or schema:
            raise RequestError("A grammar can't be used with tools or a JSON schema. Drop one.", "grammar")
        # A GBNF grammar applies from the first token, unless the prompt has already opened the reasoning.
        reasoning, answer = replace(reasoning, is_expected=False), add_gbnf(rules, request.grammar)
    elif chat and form:
        if len(json.dumps(form.tools)) > MAX_TOOL_CHARACTERS:
            raise RequestError(
                f"The tools' parameters are over the limit of {MAX_TOOL_CHARACTERS} characters. Send fewer.",
                "tools",
            )
        if chat.must_call:
            answer = rules.rule(form.calls(rules))
        elif schema:
            answer = rules.either(form.calls(rules), reasoning.framed(add_schema(rules, enforceable(schema))))
        else:
            answer = rules.rule(form.text_or_calls(rules, reasoning.free_text(rules)))
    elif schema:
        answer = rules.rule(reasoning.framed(add_schema(rules, enforceable(schema))))
    else:
        return None
    start = reasoning.before(rules, answer)
    if isinstance(form, TaggedFormat) and (thought := reasoning.until_call(rules)):
        start += f" | {thought} {form.after_opening(rules)}"
    if reasoning.turn_opening:
        start = f"{literal(reasoning.turn_opening)} ({start})"
    return rules.grammar(start)
