"""Describes a way of writing tool calls as data: the markup that stands around names and arguments.

In the markup, `$name` stands for the tool's name, `$key` for a parameter's, and `$id` for any short word,
such as a call's id or index. Where a field lists several spellings, the first is the one that we print.
"""

from dataclasses import dataclass
from typing import Literal

CDATA, CDATA_END = "<![CDATA[", "]]>"


@dataclass(frozen=True)
class ParameterSyntax:
    """How arguments are written one by one, in formats that do not use a JSON object.

    With `values` as "json", "python" or "xml", a string stands bare between `key` and `closing`, and any
    other value is in that notation. With "python literals" or "gemma literals", strings are quoted too.
    """

    key: str
    closing: str = ""
    separator: str = ""
    values: Literal["json", "python", "xml", "python literals", "gemma literals"] = "json"
    has_cdata: bool = False  # A string may stand in XML's CDATA section.


@dataclass(frozen=True)
class CallSyntax:
    """The markup of an answer's calls.

    The first call is `opening`, the name, `after_name` and the arguments. A further call starts with
    `between` instead. The closing may stop after its first tag or character, since models often leave out
    the rest.
    """

    opening: tuple[str, ...]
    after_name: tuple[str, ...]
    closing: tuple[str, ...] = ("",)
    between: tuple[str, ...] = ()  # This is empty if an answer can hold only one call.
    parameters: ParameterSyntax | None = None  # Without this, the arguments are one JSON object.
    # Once the model has written one of these starts of an opening, a call must follow. Any other opening
    # counts only together with a tool's name and what follows it.
    triggers: tuple[str, ...] = ()
    # These openings look like ordinary text, so they count only at the start of an answer.
    leading: tuple[str, ...] = ()
    ends_reasoning: bool = False  # The first trigger also ends reasoning that the model has not closed.
    sorts_keys: bool = False  # The keys of a JSON object come in alphabetical order.

    def markup(self) -> tuple[str, ...]:
        """Returns all the markup, so that the control tokens in it can be found."""
        values = self.parameters
        inner = (values.key, values.closing, '<|"|>' * (values.values == "gemma literals")) if values else ()
        return (*self.opening, *self.leading, *self.after_name, *self.between, *self.closing, *inner)
