"""What a chat template cannot show about its model's tool calls.

Some templates never print a call, some print one in a notation of their own, and trained models stray from
what their templates print.
"""

from dataclasses import replace

from eagle3_gguf.text.tools.hermes import Hermes
from eagle3_gguf.text.tools.syntax import CallSyntax, ParameterSyntax

_NAME = '{"name": "'


def _json_list(*marks: str) -> CallSyntax:
    """Returns the syntax of a JSON list of calls that follows one of `marks`, or starts the answer."""
    return CallSyntax(
        opening=tuple(f"{mark}{bracket}{_NAME}" for mark in marks for bracket in ("[", "")),
        after_name=('", "arguments": ', '", "parameters": '),
        closing=("}]", "}]</tool_call>", "}</tool_call>"),
        between=(f"}}, {_NAME}",),
        triggers=marks,
        leading=(f"[{_NAME}", _NAME),
    )


_HARMONY_OPENINGS = tuple(
    f"{before}to=functions." for before in ("", "<|channel|>commentary ", "<|channel|>analysis ")
)
_HARMONY_ROLE = "<|start|>assistant to=functions."
_HARMONY = CallSyntax(
    opening=(*_HARMONY_OPENINGS, _HARMONY_ROLE),
    after_name=tuple(
        f"{channel}{kind} <|message|>"
        for channel in (" <|channel|>commentary", " <|channel|>analysis", "")
        for kind in (" json", " <|constrain|> json", " code", "")
    ),
    between=tuple(f"<|end|><|start|>assistant {opening}" for opening in _HARMONY_OPENINGS),
    triggers=(_HARMONY_ROLE, *_HARMONY_OPENINGS[1:]),  # With no mark before it, an opening may be plain text.
)
_GEMMA = CallSyntax(
    opening=("<|tool_call>call:",),
    after_name=("{",),
    closing=("}<tool_call|>",),
    between=("}<tool_call|><|tool_call>call:",),
    parameters=ParameterSyntax("$key:", separator=",", values="gemma literals"),
    triggers=("<|tool_call>",),
    ends_reasoning=True,
)
_LFM2 = CallSyntax(
    opening=("<|tool_call_start|>[",),
    after_name=("(",),
    closing=(")]<|tool_call_end|>",),
    between=("), ",),
    parameters=ParameterSyntax("$key=", separator=", ", values="python literals"),
    triggers=("<|tool_call_start|>",),
    leading=("[",),
)
_M3 = "]<]minimax[>["
_MINIMAX_M3 = CallSyntax(
    opening=(f'{_M3}<tool_call>\n{_M3}<invoke name="',),
    after_name=('">',),
    closing=(f"{_M3}</invoke>\n{_M3}</tool_call>",),
    between=(f'{_M3}</invoke>\n{_M3}<invoke name="',),
    parameters=ParameterSyntax(f"{_M3}<$key>", f"{_M3}</$key>", values="xml"),
    triggers=(f"{_M3}<tool_call>",),
)
_FUNCTIONARY = CallSyntax(opening=(">>>",), after_name=("\n",), between=(">>>",), leading=("",))
_R1_CALL = "<｜tool▁call▁begin｜>function<｜tool▁sep｜>"  # noqa: RUF001
_R1_CALLS, _R1_END = "<｜tool▁calls▁begin｜>", "\n```<｜tool▁call▁end｜>"  # noqa: RUF001
_DEEPSEEK_R1 = CallSyntax(
    opening=(_R1_CALLS + _R1_CALL,),
    after_name=("\n```json\n",),
    closing=(f"{_R1_END}<｜tool▁calls▁end｜>",),  # noqa: RUF001
    between=(f"{_R1_END}\n{_R1_CALL}",),
    triggers=(_R1_CALLS,),
)

# A template whose source holds the text on the left gets this syntax, whatever it prints.
STATED = (
    ("<|channel|>commentary", _HARMONY),
    ("<|tool_call>call:", _GEMMA),
    ("<|tool_call_start|>", _LFM2),
    (_M3, _MINIMAX_M3),
    (">>>all", _FUNCTIONARY),
)
# These are for templates that never print a call. Granite 3.1's prompt asks for the first of its two
# tags, but the model writes the second.
UNPRINTED = (
    ("<|tool_call|>", _json_list("<|tool_call|>", "<tool_call>")),
    ("List of tools: ", _LFM2),
    (_R1_CALLS, _DEEPSEEK_R1),
    ("<tool_call>", Hermes.syntax),
)

# Models leave out these parts of what their templates print.
_OMITTED = ("[CALL_ID]$id", ', "id": "$id"', "functions.", "<|tool_calls_section_begin|>")
# The models whose templates hold one of these may call a tool without closing their reasoning: Kimi K2,
# DeepSeek V3.2 and V4, Ministral, and Ling.
_ENDS_REASONING = ("<|tool_calls_section_begin|>", "DSML", "[THINK]", "Bailing V3")


def with_model_quirks(syntax: CallSyntax, template: str) -> CallSyntax:
    """Extends a syntax that was derived from `template` with the ways that trained models stray from it."""

    def spellings(printed: tuple[str, ...]) -> tuple[str, ...]:
        for part in _OMITTED:
            printed += tuple(each.replace(part, "") for each in printed if part in each)
        return printed

    return replace(
        syntax,
        opening=spellings(syntax.opening),
        after_name=spellings(syntax.after_name),
        closing=spellings(syntax.closing),
        between=spellings(syntax.between),
        ends_reasoning=bool(syntax.triggers) and any(sign in template for sign in _ENDS_REASONING),
    )
