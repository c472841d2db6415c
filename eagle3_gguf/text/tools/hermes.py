"""The tool-call format of Hermes, Qwen2.5 and Qwen3."""

from eagle3_gguf.text.answer_reader import AnswerReader, Reading
from eagle3_gguf.text.grammars.rules import GAP, Rules, literal
from eagle3_gguf.text.grammars.schema import add_schema
from eagle3_gguf.text.tools.call_format import TaggedFormat

_BEFORE_NAME, _AFTER_NAME = '{"name": "', '", "arguments": '


class Hermes(TaggedFormat):
    """A call is `<tool_call>{"name": "f", "arguments": {...}}</tool_call>`."""

    sign = r'<tool_call>\s*\{\s*"name": ?"probe"'

    def _call(self, rules: Rules, name: str) -> str:
        head = rules.terminal(f"{GAP} {literal(_BEFORE_NAME + name + _AFTER_NAME)}")
        return f'{head} {add_schema(rules, self.tools[name])} "}}"'

    def _read_call(self, answer: AnswerReader) -> Reading[None]:
        if (yield from self._read_name(answer, _BEFORE_NAME, _AFTER_NAME)):
            yield from answer.json_object(answer.arguments)
