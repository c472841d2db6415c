"""Finds a chat template's tool-call format, and prompts for Hermes's if it has none that we know."""

import json
import re
from typing import Any

from eagle3_convert.errors import Eagle3Error
from eagle3_gguf.llama.chat_template import ChatTemplate
from eagle3_gguf.text.tools.call_format import CLOSING, OPENING, ToolCallFormat
from eagle3_gguf.text.tools.hermes import Hermes
from eagle3_gguf.text.tools.llama3 import Llama3
from eagle3_gguf.text.tools.qwen_xml import QwenXml

Turn = dict[str, Any]

# These are all the tool-call formats. A template gets the first whose `sign` matches.
FORMATS: tuple[type[ToolCallFormat], ...] = (QwenXml, Hermes, Llama3)

_INSTRUCTION = """You can call these tools:
{tools}

To call one, write this, with its name and arguments:
<tool_call>
{{"name": "tool_name", "arguments": {{"key": "value"}}}}
</tool_call>
Its result will come back in <tool_response> tags."""


def detect_format(template: ChatTemplate) -> type[ToolCallFormat] | None:
    """Renders a sample call, and returns the format that the template printed it in, if we know it."""
    parameters = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}}
    tool = {"type": "function", "function": {"name": "probe", "description": "x", "parameters": parameters}}
    call = {"id": "probe0001", "type": "function", "function": {"name": "probe", "arguments": {"x": "y"}}}
    turns: list[Turn] = [
        {"role": "user", "content": "Hello"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "z", "name": "probe", "tool_call_id": call["id"]},
    ]
    try:
        prompt = template.render(turns, {"tools": [tool]})
    except Eagle3Error:
        return None
    return next((form for form in FORMATS if re.search(form.sign, prompt)), None)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def spell_out(turns: list[Turn], tools: list[dict[str, Any]]) -> list[Turn]:
    """Rewrites a conversation with tools as plain system, user and assistant turns.

    Calls and results become text in the Hermes format, and the system message describes `tools`.
    """
    plain: list[Turn] = []
    last_role = None
    for turn in map(dict, turns):
        role, calls = turn["role"], [call["function"] for call in turn.pop("tool_calls", ())]
        texts = [turn["content"], *(f"{OPENING}\n{_json(call)}\n{CLOSING}" for call in calls)]
        turn["content"] = "\n".join(filter(None, texts))
        if role == "tool":
            earlier = plain.pop()["content"] + "\n" if last_role == "tool" else ""
            turn = {
                "role": "user",
                "content": f"{earlier}<tool_response>\n{turn['content']}\n</tool_response>",
            }
        plain.append(turn)
        last_role = role
    if tools:
        instruction = _INSTRUCTION.format(tools="\n".join(_json(tool["function"]) for tool in tools))
        system = plain.pop(0)["content"] + "\n\n" if plain[0]["role"] == "system" else ""
        plain.insert(0, {"role": "system", "content": system + instruction})
    return plain
