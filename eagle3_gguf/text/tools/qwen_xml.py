"""The tool-call format of Qwen3-Coder and Qwen3.5."""

from eagle3_gguf.text.tools.call_format import CLOSING, OPENING, TaggedFormat
from eagle3_gguf.text.tools.syntax import CallSyntax, ParameterSyntax

# Qwen3-Coder often leaves out the opening tag.
_OPENINGS = (f"{OPENING}\n<function=", "<function=")
_CLOSING = f"</function>\n{CLOSING}"


class QwenXml(TaggedFormat):
    """A call is `<tool_call><function=f><parameter=x>...</parameter></function></tool_call>`."""

    sign = r"<tool_call>\s*<function=probe>\s*<parameter="
    syntax = CallSyntax(
        opening=_OPENINGS,
        after_name=(">",),
        closing=(_CLOSING,),
        between=tuple(f"{end}\n{start}" for end in (_CLOSING, "</function>") for start in _OPENINGS),
        parameters=ParameterSyntax("<parameter=$key>\n", "\n</parameter>\n"),
        triggers=(OPENING,),
        ends_reasoning=True,
    )
