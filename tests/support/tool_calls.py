"""Prepares chat requests with a given template, and tries answers on their grammars and parsers."""

from functools import cache

import numpy as np

from eagle3_gguf.api.chat_prompt import ChatWriter
from eagle3_gguf.api.openai.requests import ChatRequest
from eagle3_gguf.api.request_grammar import grammar_of
from eagle3_gguf.llama.chat_template import ChatTemplate
from eagle3_gguf.text.answer_parser import AnswerParser
from eagle3_gguf.text.grammars.matcher import Vocabulary
from tests.support import tiny_models
from tests.support.prompts import chat_of


def tool(name, required, /, **properties):
    parameters = {"type": "object", "properties": properties, "required": required}
    return {
        "type": "function",
        "function": {"name": name, "description": "Does it.", "parameters": parameters},
    }


WRITE = tool(
    "write",
    ["text"],
    text={"type": "string"},
    count={"type": "integer"},
    note={"anyOf": [{"type": "string"}, {"type": "null"}]},
    tags={"type": "array", "items": {"type": "string"}},
)


def calling(*calls, content="", **fields):
    """Returns an assistant's message with a call for each name and arguments."""
    listed = [
        {"id": f"abcdefgh{index}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for index, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": content, **fields} | ({"tool_calls": listed} if calls else {})


@cache
def writer_of(source):
    return ChatWriter(ChatTemplate(source, bos="", eos=""), {}, "auto")


def prepared(source, **fields):
    request = ChatRequest(**chat_of(**fields))
    return request, writer_of(source).write(request)


def parse(chat, text, random=None):
    """Returns the reasoning, content and calls that are parsed from text that comes in random pieces."""
    cuts = [0, *(np.flatnonzero(random.random(len(text)) < 0.4) if random else [])]
    parser, found = (
        AnswerParser(chat.reasoning, chat.form),
        {"reasoning_content": "", "content": "", "call": []},
    )
    for start, end in zip(cuts, [*cuts[1:], None], strict=True):
        for kind, part in parser.feed(text[start:end], last=end is None):
            if kind == "arguments":
                found["call"][-1][1] += part
            else:
                found[kind] += [[part, ""]] if kind == "call" else part
    return tuple(found.values())


def checker(engine, request, chat):
    """Returns a function that tells whether the request's grammar accepts a whole answer."""
    start = Vocabulary(engine.prompter.model, {}).matcher(grammar_of(request, chat))

    def check(text):
        matcher, tokens = start.copy(), [*engine.prompter.split(text, parse_special=False), tiny_models.EOS]
        return all(matcher.allows(token) and not matcher.accept(token) for token in tokens)

    return check


def accepts(engine, request, chat, text):
    return checker(engine, request, chat)(text)
