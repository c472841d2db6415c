"""The tool-call format of Llama 3.1 to 3.3."""

from eagle3_gguf.text.tools.call_format import TaggedFormat
from eagle3_gguf.text.tools.syntax import CallSyntax

PYTHON_TAG = "<|python_tag|>"


class Llama3(TaggedFormat):
    """The whole answer is one call, `{"name": "f", "parameters": {...}}`, with no tags around it."""

    sign = r'\{"name": "probe", "parameters"'
    syntax = CallSyntax(
        opening=(),
        after_name=('", "parameters": ', '", "arguments": '),
        closing=("}",),
        leading=tuple(
            f'{tag}{{{kind}"name": "' for tag in ("", PYTHON_TAG) for kind in ("", '"type": "function", ')
        ),
    )
