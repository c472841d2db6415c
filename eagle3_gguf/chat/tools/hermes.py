"""<tool_call>{"name": "f", "arguments": {...}}</tool_call>, as Hermes, Qwen2.5 and Qwen3 write."""

from eagle3_gguf.chat.reading import Answer, Reading
from eagle3_gguf.chat.tools.form import TaggedForm
from eagle3_gguf.constraints.rules import GAP, Rules, literal
from eagle3_gguf.constraints.schema import add_schema

_BEFORE_NAME, _AFTER_NAME = '{"name": "', '", "arguments": '


class Hermes(TaggedForm):
    sign = r'<tool_call>\s*\{\s*"name": ?"probe"'

    def _call(self, rules: Rules, name: str) -> str:
        head = rules.terminal(f"{GAP} {literal(_BEFORE_NAME + name + _AFTER_NAME)}")
        return f'{head} {add_schema(rules, self.tools[name])} "}}"'

    def _read_call(self, answer: Answer) -> Reading[None]:
        if (yield from self._read_name(answer, _BEFORE_NAME, _AFTER_NAME)):
            yield from answer.json_object(answer.arguments)
