"""Builds one grammar, in llguidance's dialect of Lark, out of several parts."""

import json
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

ANYTHING = "/(?s:.*)/"
# Optional white space is bounded, or a weak model could write it until the context is full.
GAP = r"/[ \n]{0,4}/"

_Added = TypeVar("_Added")


def literal(text: str) -> str:
    """Returns an expression that matches exactly `text`."""
    return json.dumps(text, ensure_ascii=False)


class Rules:
    """Collects a grammar's rules. Methods that add one return its name, for use in other expressions."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._names = 0
        self._added: dict[Hashable, Any] = {}

    def once(self, key: Hashable, add: Callable[["Rules"], _Added]) -> _Added:
        """Calls `add` the first time that `key` is given, and returns the same result ever after."""
        if key not in self._added:
            self._added[key] = add(self)
        added: _Added = self._added[key]
        return added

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
        """Adds a terminal: a regular expression that matches as much as it can, and never backtracks."""
        return self.define(self.new_name("TERMINAL"), expression)

    def shortest(self, expression: str) -> str:
        """Adds a lazy rule: a regular expression that ends at its first match."""
        return self.define(self.new_name(), expression, "[lazy]")

    def grammar(self, start: str) -> str:
        """Returns the source of the whole grammar, with the expression `start` as its start rule."""
        # Without `no_forcing`, fixed text could be spelled only in the tokens that the tokenizer chooses.
        return "\n".join(['%llguidance {"no_forcing": true}', f"start: {start}", *self._lines])
