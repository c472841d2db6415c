"""The tool-call format of Hermes, Qwen2.5, Qwen3 and SmolLM3. It is also taught to models that have none."""

from eagle3_gguf.text.tools.call_format import CLOSING, OPENING, TaggedFormat
from eagle3_gguf.text.tools.syntax import CallSyntax


class Hermes(TaggedFormat):
    """A call is `<tool_call>{"name": "f", "arguments": {...}}</tool_call>`."""

    sign = r'<tool_call>\s*\{\s*"name": ?"probe"'
    syntax = CallSyntax(
        opening=(f'{OPENING}\n{{"name": "',),
        after_name=('", "arguments": ',),
        closing=(f"}}\n{CLOSING}",),
        between=(f'}}\n{CLOSING}\n{OPENING}\n{{"name": "',),
        triggers=(OPENING,),
    )
