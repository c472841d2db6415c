"""Steers every engine in this process to write given answers, by raising their tokens' logits."""

from collections import deque
from dataclasses import replace

from eagle3_gguf.decoding.logits_processors import LogitsProcessors
from eagle3_gguf.text.prompter import Prompter

# This template has Qwen3's switch: with reasoning off, the prompt ends with an empty pair of tags.
THINKING_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: "
    "{% if not enable_thinking %}<think></think>{% endif %}{% endif %}"
)


def script_answers(monkeypatch, *answers):
    """Makes each new sequence write the next answer. Returns the list to which its prompt's text is added."""
    start, waiting, prompts = Prompter.start, deque(answers), []

    def steered(prompter, tokens, *arguments, steering=None, **options):
        prompts.append(prompter.detokenize(tokens))
        script = iter(prompter.split(waiting.popleft()))

        def steer(_, logits):
            logits[next(script, prompter.model.eos)] += 1000

        steering = replace(steering or LogitsProcessors(), edit_logits=steer)
        return start(prompter, tokens, *arguments, steering=steering, **options)

    monkeypatch.setattr(Prompter, "start", steered)
    return prompts
