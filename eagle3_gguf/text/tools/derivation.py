"""Derives the syntax of tool calls from the way a chat template prints some sample calls."""

import re
from dataclasses import replace
from typing import Any

from eagle3_gguf.llama.chat_template import ChatTemplate
from eagle3_gguf.text.patterns import MARK, any_of, exact, shared_start, units
from eagle3_gguf.text.reasoning import ReasoningTags
from eagle3_gguf.text.tools.syntax import CDATA, CallSyntax, ParameterSyntax

NAME, DESCRIPTION = "probe", "ProbeDescription"
_OTHER_NAME, _QUESTION, _ANSWER = "second_call", "ProbeQuestion", "ProbeAnswer"
_ARGUMENTS = {"key_a": "text_a", "key_b": "text_b", "key_c": [True]}
_PROPERTIES = {
    key: {"type": "string" if isinstance(value, str) else "array", "description": "x"}
    for key, value in _ARGUMENTS.items()
}
SAMPLE_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": DESCRIPTION,
            "parameters": {"type": "object", "properties": _PROPERTIES, "required": ["key_a"]},
        },
    }
    for name in (NAME, _OTHER_NAME)
]
_FRAME_UNITS = 4
_AS_JSON = r'\{\s*"key_a":\s*"text_a",\s*"key_b":\s*"text_b",\s*"key_c":\s*\[\s*true\s*\]\s*\}'
_AS_TAGS = r"key_a(.*?)text_a(.*?)key_b.*?text_b.*?key_c(.*?)\[([tT])rue\]"


def _printed(template: ChatTemplate, variables: dict[str, Any], **answer: Any) -> str:
    """Returns what the template prints after the user's question, or "" if it fails."""
    turns = [{"role": "user", "content": _QUESTION}, {"role": "assistant", "content": "", **answer}]
    turns[-1]["reasoning_content"] = ""
    return template.try_render(turns, variables, generation_prompt=False).partition(_QUESTION)[2]


def printed_calls(
    template: ChatTemplate, variables: dict[str, Any], count: int = 1, arguments: Any = _ARGUMENTS
) -> str:
    """Returns the end of a conversation whose answer is `count` sample calls, or "" if it lacks them."""
    calls = [
        {"id": f"callid00{index}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for index, name in enumerate((NAME, _OTHER_NAME)[:count])
    ]
    printed = _printed(template, variables, tool_calls=calls)
    return printed if printed.count("text_a") == count else ""


def _with_placeholders(markup: str) -> str:
    return re.sub(r"callid00\d|\b\d\b", "$id", re.sub(rf"\b(?:{NAME}|{_OTHER_NAME})\b", "$name", markup))


def _trigger(opening: str, plain: str) -> tuple[str, ...]:
    """Returns the shortest start of `opening` that ends in a mark, and that a plain answer does not hold."""
    starts = (opening[: mark.end()] for mark in re.finditer(MARK, opening))
    return next(((start,) for start in starts if start not in plain and "$" not in start), ())


def _parameter_syntax(arguments: re.Match[str], after: str) -> tuple[str, ParameterSyntax]:
    """Returns the markup before a key, and the syntax of a parameter. `after` follows the last value."""
    after_key, between, after_list_key, initial = arguments.groups()
    shared = "".join(shared_start(units(between), units(after)))
    closing = shared[: shared.rfind(">") + 1]
    before_key = between.removeprefix(closing).lstrip()
    # Some formats name the value's type after the key.
    pairs = zip(units(after_key), units(after_list_key), strict=False)
    after_key = "".join(unit if unit == other else "$id" for unit, other in pairs)
    key = f"{before_key}$key{after_key}"
    return before_key, ParameterSyntax(key, closing, values="python" if initial == "T" else "json")


def derive_syntax(
    template: ChatTemplate, variables: dict[str, Any], tags: ReasoningTags
) -> CallSyntax | None:
    """Returns the syntax of the calls that the template prints, or None if it has none that can be described.

    The markup of calls is whatever tells them apart from a plain answer, less the marks in `tags`.
    """
    printed = printed_calls(template, variables, 2) or printed_calls(template, variables)
    plain = _printed(template, variables, content=_ANSWER)
    start = "".join(shared_start(units(printed), units(plain)))
    ending = shared_start(units(printed)[::-1], units(plain)[::-1])[::-1]
    # Muse starts a plain answer with "to=user", and a call with "to=" and the tool's name.
    printed = printed.removeprefix(start.removesuffix("to=")).removesuffix("".join(ending))
    marks = any_of(map(exact, filter(None, (tags.start, tags.end, *tags.framing))))
    printed = re.sub(rf"\A(?:\s*{marks})*\s*", "", printed)

    found = [*re.finditer(_AS_JSON, printed)] or [*re.finditer(_AS_TAGS, printed, re.DOTALL)]
    if not found:
        return None
    opening, name, after_name = printed[: found[0].start()].partition(NAME)
    between = printed[found[0].end() : found[-1].start()].partition(_OTHER_NAME)[0]
    closing, parameters = printed[found[-1].end() :], None
    if found[0].groups():
        before_key, parameters = _parameter_syntax(found[0], closing)
        parameters = replace(parameters, has_cdata=CDATA in template.source)
        after_name = after_name.removesuffix(before_key).rstrip()
        between, closing = (each.removeprefix(parameters.closing) for each in (between, closing))
    if not name or (parameters and not (parameters.closing and closing.strip())):
        return None
    opening, after_name, between, closing = map(_with_placeholders, (opening, after_name, between, closing))
    unsorted = printed_calls(template, variables, arguments={"key_b": "text_b", "key_a": "text_a"})
    return CallSyntax(
        opening=(opening,),
        after_name=(after_name,),
        # A family that frames its messages writes a few more marks before the token that ends the answer.
        closing=(closing, closing + "".join(ending[:_FRAME_UNITS])) if tags.framing else (closing,),
        between=(between,) if len(found) > 1 else (),
        parameters=parameters,
        triggers=_trigger(opening, plain + tags.start),
        sorts_keys=0 <= unsorted.find("text_a") < unsorted.find("text_b"),
    )
