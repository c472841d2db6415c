"""Builds one grammar, in llguidance's dialect of Lark, out of several parts."""

import json

ANYTHING = "/(?s:.*)/"
# Bounded, or a weak model can write white space until the context is full.
GAP = r"/[ \n]{0,4}/"


def literal(text: str) -> str:
    """`text` as it is, whatever it holds."""
    return json.dumps(text, ensure_ascii=False)


class Rules:
    """Each method takes an expression, and returns a name to use in others."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._names = 0

    def new_name(self, prefix: str = "rule") -> str:
        self._names += 1
        return f"{prefix}{self._names}"

    def define(self, name: str, expression: str, attribute: str = "") -> str:
        self._lines.append(f"{name}{attribute}: {expression}")
        return name

    def rule(self, expression: str) -> str:
        return self.define(self.new_name(), expression)

    def either(self, *expressions: str) -> str:
        return self.rule(" | ".join(expressions))

    def terminal(self, expression: str) -> str:
        """A regular expression, which matches as much as it can and gives nothing back."""
        return self.define(self.new_name("TERMINAL"), expression)

    def shortest(self, expression: str) -> str:
        """A regular expression that ends at its first match."""
        return self.define(self.new_name(), expression, "[lazy]")

    def grammar(self, start: str) -> str:
        # With forcing, fixed text could be spelled only by the tokens that the tokenizer would choose.
        return "\n".join(['%llguidance {"no_forcing": true}', f"start: {start}", *self._lines])
