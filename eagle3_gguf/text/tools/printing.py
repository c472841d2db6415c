"""Writes tools, calls and results as text, for chat templates that do not print them."""

from typing import Any

from eagle3_gguf.text.tools.hermes import Hermes
from eagle3_gguf.text.tools.literals import to_json
from eagle3_gguf.text.tools.syntax import CallSyntax, ParameterSyntax

Turn = dict[str, Any]

RESULT, RESULT_END = "<tool_response>", "</tool_response>"
_INSTRUCTION = """You can call these tools:
{tools}

To call one, write this, with its name and arguments:
{example}"""
_RESULTS = "\nIts result will come back in <tool_response> tags."


def _argument(syntax: ParameterSyntax, key: str, value: Any) -> str:
    is_bare = isinstance(value, str) and syntax.closing
    text = value if is_bare else repr(value) if "python" in syntax.values else to_json(value)
    return syntax.key.replace("$key", key) + text + syntax.closing.replace("$key", key)


def print_calls(syntax: CallSyntax, functions: list[dict[str, Any]]) -> str:
    """Returns calls as a model would write them. Each of `functions` has a name and arguments."""
    text, opening = "", (syntax.opening or syntax.leading)[0]
    between = syntax.between[0] if syntax.between else f"{syntax.closing[0]}\n{opening}"
    for index, function in enumerate(functions):
        arguments, parameters = function["arguments"], syntax.parameters
        head = f"{between if index else opening}$name{syntax.after_name[0]}"
        text += head.replace("$id", str(index)).replace("$name", function["name"])
        if parameters and isinstance(arguments, dict):
            text += parameters.separator.join(_argument(parameters, *each) for each in arguments.items())
        else:
            text += arguments if isinstance(arguments, str) else to_json(arguments)
    return text + syntax.closing[0].replace("$id", "0") if functions else ""


def calls_as_text(turns: list[Turn], syntax: CallSyntax) -> list[Turn]:
    """Moves each turn's calls into its content."""
    plain = []
    for turn in map(dict, turns):
        calls = print_calls(syntax, [call["function"] for call in turn.pop("tool_calls", ())])
        plain.append(turn | {"content": "\n".join(filter(None, (turn["content"], calls)))})
    return plain


def result_as_text(turn: Turn) -> Turn:
    return {"role": "user", "content": f"{RESULT}\n{turn['content']}\n{RESULT_END}"}


def results_as_text(turns: list[Turn]) -> list[Turn]:
    """Makes one user's turn out of each run of tool results."""
    plain: list[Turn] = []
    for previous, turn in zip([None, *turns], turns, strict=False):
        if turn["role"] != "tool":
            plain.append(turn)
        elif previous and previous["role"] == "tool":
            plain[-1]["content"] += "\n" + result_as_text(turn)["content"]
        else:
            plain.append(result_as_text(turn))
    return plain


def with_instruction(turns: list[Turn], tools: list[dict[str, Any]], syntax: CallSyntax) -> list[Turn]:
    """Adds our own description of `tools`, and of how to call them, to the system message."""
    instruction = _INSTRUCTION.format(
        tools="\n".join(to_json(tool["function"]) for tool in tools),
        example=print_calls(syntax, [{"name": "tool_name", "arguments": {"key": "value"}}]),
    ) + _RESULTS * (syntax == Hermes.syntax)
    if turns[0]["role"] == "system":
        return [{"role": "system", "content": f"{turns[0]['content']}\n\n{instruction}"}, *turns[1:]]
    return [{"role": "system", "content": instruction}, *turns]
