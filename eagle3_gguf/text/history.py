"""Rearranges a conversation that a chat template refuses, or from which it would drop a message.

Templates accept fewer conversations than OpenAI's API does. A conversation that a template prints in full
is never changed. Any other gets only the repairs that this template needs.
"""

import hashlib
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import takewhile
from typing import Any

from pydantic_core import from_json

from eagle3_gguf.llama.chat_template import TemplateRefusalError
from eagle3_gguf.text.tools.printing import (
    RESULT,
    RESULT_END,
    Turn,
    calls_as_text,
    result_as_text,
    results_as_text,
)
from eagle3_gguf.text.tools.syntax import CallSyntax

Repair = Callable[[list[Turn]], list[Turn]]

_MARK = "eagle3mark{}x"
_MARKS = re.compile(_MARK.format(r"(\d+)"))
_CHANNEL_MARKS = re.compile(r"(?:<\|(?:channel|start)\|>\w+|<\|(?:message|end)\|>)+")


def _with_functions(turn: Turn, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Turn:
    """Returns the turn with the fields that `change` returns for each call's function."""
    calls = [
        call | {"function": call["function"] | change(call["function"])}
        for call in turn.get("tool_calls", ())
    ]
    return turn | {"tool_calls": calls} if calls else turn


def with_arguments(turns: list[Turn], change: Callable[[Any], Any]) -> list[Turn]:
    """Returns the turns with `change` applied to the arguments of every call."""
    return [_with_functions(turn, lambda call: {"arguments": change(call["arguments"])}) for turn in turns]


def _as_object(arguments: Any) -> dict[str, Any]:
    """Returns as much as can be read of the arguments of a call that was cut short, or malformed."""
    value = arguments
    if isinstance(arguments, str):
        with suppress(ValueError):
            value = from_json(arguments, allow_partial="trailing-strings")
    return value if isinstance(value, dict) else {"arguments": arguments}


def _complete_arguments(turns: list[Turn]) -> list[Turn]:
    return with_arguments(turns, _as_object)


def _drop_empty_answers(turns: list[Turn]) -> list[Turn]:
    """Leaves out the answers that have neither text nor calls, such as one that ended while reasoning."""
    return [turn for turn in turns if turn["role"] != "assistant" or turn["content"] or "tool_calls" in turn]


def _add_reasoning(turns: list[Turn]) -> list[Turn]:
    """Gives empty reasoning to the answers that have none."""
    return [{"reasoning_content": ""} | turn if turn["role"] == "assistant" else turn for turn in turns]


def _text_or_thinking(turns: list[Turn]) -> list[Turn]:
    """Joins the reasoning and the text before a call, since gpt-oss's template takes only one of them."""
    return [
        turn | {"content": "", "thinking": f"{turn['thinking']}\n\n{turn['content']}"}
        if turn.get("thinking") and turn["content"] and "tool_calls" in turn
        else turn
        for turn in turns
    ]


def _drop_channel_marks(turns: list[Turn]) -> list[Turn]:
    """Removes the marks from an answer of gpt-oss with inline reasoning, since its template refuses them."""
    return [
        turn | {key: _CHANNEL_MARKS.sub("\n", turn[key]) for key in ("content", "thinking") if key in turn}
        if turn["role"] == "assistant"
        else turn
        for turn in turns
    ]


def _label_calls(turns: list[Turn]) -> list[Turn]:
    """Gives each call an id of nine characters, as Mistral demands, and its result that id and the name."""
    labelled: list[Turn] = []
    waiting: list[tuple[Any, Turn]] = []
    for position, turn in enumerate(turns):
        if given := turn.get("tool_calls"):
            seeds = (f"{position} {index}".encode() for index in range(len(given)))
            ids = (hashlib.sha256(seed).hexdigest()[:9] for seed in seeds)
            calls = [call | {"id": each} for call, each in zip(given, ids, strict=True)]
            waiting = [(old.get("id"), new) for old, new in zip(given, calls, strict=True)]
            labelled.append(turn | {"tool_calls": calls})
        elif turn["role"] == "tool" and waiting:
            index = next((at for at, (old, _) in enumerate(waiting) if old == turn.get("tool_call_id")), 0)
            call = waiting.pop(index)[1]
            labelled.append(turn | {"tool_call_id": call["id"], "name": call["function"]["name"]})
        else:
            labelled.append(turn)
    return labelled


def _stray_results_as_text(turns: list[Turn]) -> list[Turn]:
    """Makes a user's turn out of each tool result that does not directly follow a call for it."""
    repaired, waiting = [], 0
    for turn in turns:
        waiting = waiting - 1 if turn["role"] == "tool" else len(turn.get("tool_calls", ()))
        repaired.append(result_as_text(turn) if waiting < 0 else turn)
    return repaired


def _one_call_each(turns: list[Turn]) -> list[Turn]:
    """Splits a turn with several calls into a turn for each, which its result follows."""
    repaired: list[Turn] = []
    position = 0
    while position < len(turns):
        turn, position = turns[position], position + 1
        if len(calls := turn.get("tool_calls", ())) < 2:
            repaired.append(turn)
            continue
        results = [*takewhile(lambda each: each["role"] == "tool", turns[position : position + len(calls)])]
        position += len(results)
        for index, call in enumerate(calls):
            repaired.append(
                ({"role": "assistant", "content": ""} if index else turn) | {"tool_calls": [call]}
            )
            if own := [each for each in results if each.get("tool_call_id") == call.get("id")]:
                results.remove(own[0])
                repaired.append(own[0])
        repaired += results
    return repaired


def _merged(turns: list[Turn], role: str) -> list[Turn]:
    """Joins neighbouring turns of one role, unless the first has calls."""
    repaired: list[Turn] = []
    for turn in turns:
        if repaired and repaired[-1]["role"] == turn["role"] == role and "tool_calls" not in repaired[-1]:
            texts = filter(None, (repaired[-1]["content"], turn["content"]))
            repaired[-1] = repaired[-1] | turn | {"content": "\n\n".join(texts)}
        else:
            repaired.append(turn)
    return repaired


def _leading_system_turns(turns: list[Turn]) -> int:
    return len([*takewhile(lambda turn: turn["role"] == "system", turns)])


def _other_roles_as_user(turns: list[Turn]) -> list[Turn]:
    """Makes a user's turn of each turn with an unknown role, and of each system message after the start."""
    first = _leading_system_turns(turns)
    return turns[:first] + [
        turn if turn["role"] in ("user", "assistant", "tool") else turn | {"role": "user"}
        for turn in turns[first:]
    ]


def _system_as_user(turns: list[Turn]) -> list[Turn]:
    return [turn | {"role": "user"} if turn["role"] == "system" else turn for turn in turns]


def _user_first(turns: list[Turn]) -> list[Turn]:
    """Puts a user's turn before a conversation that does not start with one of the user's own."""
    first = _leading_system_turns(turns)
    if first < len(turns) and turns[first]["role"] == "user" and RESULT not in turns[first]["content"]:
        return turns
    return [*turns[:first], {"role": "user", "content": "Go on."}, *turns[first:]]


def _answer_before_user(turns: list[Turn]) -> list[Turn]:
    """Puts a short answer between a call or a result and a user's turn that follows it."""
    repaired: list[Turn] = []
    for turn in turns:
        if (
            turn["role"] == "user"
            and repaired
            and (repaired[-1]["role"] == "tool" or "tool_calls" in repaired[-1])
        ):
            repaired.append({"role": "assistant", "content": "OK."})
        repaired.append(turn)
    return repaired


def _roles_alternate(turns: list[Turn]) -> bool:
    """Returns whether the user and the assistant simply take turns, with the user first and last.

    One system message may come before them.
    """
    rest = turns[turns[0]["role"] == "system" :]
    roles = ("user", "assistant")
    return len(rest) % 2 == 1 and all(
        turn["role"] == roles[index % 2] and "tool_calls" not in turn for index, turn in enumerate(rest)
    )


def _marked(turns: list[Turn]) -> tuple[list[Turn], dict[str, int]]:
    """Adds a numbered mark to every text and call, so that a prompt shows which the template has dropped.

    It also returns the index of the turn for each number. The text beside a call gets no mark, since some
    models were trained without that text.
    """
    owners: dict[str, int] = {}

    def mark(text: str, index: int) -> str:
        owners[number := str(len(owners))] = index
        body = text.removesuffix(RESULT_END)  # Qwen's templates look for this at the end of a user's turn.
        return body + _MARK.format(number) + text[len(body) :]

    def marked(index: int, turn: Turn) -> Turn:
        if "tool_calls" in turn:
            return _with_functions(turn, lambda call: {"name": mark(call["name"], index)})
        return turn | {"content": mark(turn["content"], index)} if turn["content"].strip() else turn

    return [marked(*each) for each in enumerate(turns)], owners


def _repaired(turns: list[Turn], repairs: list[Repair]) -> list[Turn]:
    for repair in repairs:
        turns = repair(turns)
    return turns


def render_all(turns: list[Turn], render: Callable[[list[Turn]], str], syntax: CallSyntax) -> str:
    """Returns a prompt that holds every message. `syntax` is for calls that must be written as text."""
    if _roles_alternate(turns):
        with suppress(TemplateRefusalError):  # The search below raises this again if no repair helps.
            return render(turns)
    marked, owners = _marked(turns)
    tried: list[tuple[list[Turn], TemplateRefusalError | None]] = []

    def fault_of(candidate: list[Turn]) -> TemplateRefusalError | None:
        try:
            lost = owners.keys() - _MARKS.findall(render(candidate))
        except TemplateRefusalError as error:
            return error
        problem = f"The chat template leaves out message {min(map(owners.__getitem__, lost), default=0) + 1}."
        return TemplateRefusalError(f"{problem} Pass another with --chat-template-file.") if lost else None

    def fault_with(repairs: list[Repair]) -> TemplateRefusalError | None:
        candidate = _repaired(marked, repairs)
        if not any(candidate == earlier for earlier, _ in tried):
            tried.append((candidate, fault_of(candidate)))
        return next(fault for earlier, fault in tried if earlier == candidate)

    if not (fault := fault_with([])):
        return render(turns)
    as_text: Repair = partial(calls_as_text, syntax=syntax)
    repairs: list[Repair] = [
        _drop_empty_answers,
        _complete_arguments,
        _other_roles_as_user,
        _stray_results_as_text,
        _label_calls,
        _one_call_each,
        as_text,
        results_as_text,
        partial(_merged, role="system"),
        _system_as_user,
        _user_first,
        _answer_before_user,
        partial(_merged, role="user"),
        partial(_merged, role="assistant"),
        _add_reasoning,
        _text_or_thinking,
        _drop_channel_marks,
    ]
    if fault_with(repairs):
        raise fault
    # Each repair is dropped if the prompt is complete without it. The most intrusive are tried first.
    for repair in dict.fromkeys([as_text, results_as_text, _system_as_user, *repairs]):
        if not fault_with(fewer := [each for each in repairs if each is not repair]):
            repairs = fewer
    return render(_repaired(turns, repairs))
