"""The tool-call format of Llama 3.1 to 3.3."""

from eagle3_gguf.text.answer_reader import AnswerReader, Reading
from eagle3_gguf.text.grammars.rules import ANYTHING, GAP, Rules, literal
from eagle3_gguf.text.grammars.schema import add_schema
from eagle3_gguf.text.tools.call_format import ToolCallFormat

PYTHON_TAG = "<|python_tag|>"


def _heads(name: str) -> list[str]:
    """Returns the ways in which a call to the tool `name` can start.

    Each includes the name, so that an answer in JSON about something else is not taken for a call.
    """
    kinds = ("", '"type": "function", ')
    return [f'{tag}{{{kind}"name": "{name}"' for tag in ("", PYTHON_TAG) for kind in kinds]


_AFTER_HEAD = ', "parameters": '


class Llama3(ToolCallFormat):
    """The whole answer is one call, `{"name": "f", "parameters": {...}}`, with no tags around it."""

    sign = r'\{"name": "probe", "parameters"'
    markers = (PYTHON_TAG,)

    def _head(self, name: str) -> str:
        return f"{GAP} ({' | '.join(map(literal, _heads(name)))})"

    def calls(self, rules: Rules) -> str:
        calls = [
            f'{rules.terminal(self._head(name))} {literal(_AFTER_HEAD)} {add_schema(rules, parameters)} "}}"'
            for name, parameters in self.tools.items()
        ]
        return rules.either(*calls)

    def text_or_calls(self, rules: Rules, text: str) -> str:
        any_head = " | ".join(map(self._head, self.tools))
        return f"{rules.terminal(f'{text} & ~(({any_head}) {ANYTHING})')} | {self.calls(rules)}"

    def read(self, answer: AnswerReader) -> Reading[None]:
        names = {head: name for name in self.tools for head in _heads(name)}
        if head := (yield from answer.opens_with(*names)):
            answer.call(names[head])
            yield from answer.collect(_AFTER_HEAD)
            yield from answer.json_object(answer.arguments)
            yield from answer.collect("}")
        yield from answer.rest(answer.content)
