"""Renders Jinja chat templates in a sandbox, with the variables that llama-server gives them."""

import re
from collections.abc import Mapping, Sequence
from datetime import date, datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any

import jinja2

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.files.text import lossy_text
from eagle3_gguf.llama.template_sandbox import BoundedTemplate, TemplateLimitError

if TYPE_CHECKING:  # This loads llama.cpp.
    from eagle3_gguf.llama.model import LlamaModel

TemplateMessage = Mapping[str, Any]

# This template is used for a model that has none.
CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_REMEDY = "Pass another with --chat-template-file."
# Looking for this text in a rendered prompt shows what a template does with a message.
_PROBE = "eagle3-probe-text"


class TemplateRefusalError(Eagle3Error):
    """A chat template failed on some messages, or left one out. It may accept them in another form."""


def date_variables(day: date) -> dict[str, Any]:
    """Returns the template variables that give the date, in llama-server's formats."""
    return {"datetime": f"{day:%b %d %Y}", "date_string": f"{day:%d %b %Y}"}


def _check_messages(messages: Sequence[TemplateMessage]) -> list[dict[str, Any]]:
    valid = all(
        isinstance(message, Mapping) and all(isinstance(message.get(key), str) for key in ("role", "content"))
        for message in messages
    )
    if not messages or not valid:
        raise Eagle3Error(
            'The messages are not valid. Give a list such as [{"role": "user", "content": "Hi"}].'
        )
    return [dict(message) for message in messages]


def continues(messages: Sequence[TemplateMessage]) -> bool:
    """Returns whether the last message is the start of an answer, which the model is to continue."""
    return len(messages) > 1 and messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls")


class ChatTemplate:
    """A model's chat template, which is probed with sample messages to learn what input it needs."""

    def __init__(self, source: str, *, bos: str, eos: str) -> None:
        self.source = source
        self.bos, self.eos = bos, eos

    @cached_property
    def _template(self) -> BoundedTemplate:
        return BoundedTemplate(self.source)

    @cached_property
    def _inputs(self) -> set[str]:
        try:
            return self._template.inputs()
        except (jinja2.TemplateError, RecursionError):  # Rendering reports this.
            return set()

    def reads(self, variable: str) -> bool:
        """Returns whether the template takes a variable of this name."""
        return variable in self.source and variable in self._inputs

    def render(self, messages: Sequence[TemplateMessage], variables: Mapping[str, Any] | None = None) -> str:
        """Returns the prompt for the assistant's next turn.

        A last message from the assistant is continued. If the template has no system role, the system text
        goes in front of the next message.
        """
        turns, is_continued = _check_messages(messages), continues(messages)
        if len(turns) > 1 and turns[0]["role"] == "system" and not self._takes_system_role:
            turns[0:2] = [turns[1] | {"content": f"{turns[0]['content']}\n{turns[1]['content']}"}]
        if is_continued and len(turns) > 1:
            # The template knows how an answer opens, so let it write this one, and cut where the text ends.
            turns[-1]["content"] += _PROBE
            prompt = self._render(turns, variables, as_parts=self._wants_parts, generation_prompt=False)
            prompt = prompt.rpartition(_PROBE)[0]
        else:
            prompt = self._render(turns, variables, as_parts=self._wants_parts)
        if not prompt or self._ignores_messages:
            raise TemplateRefusalError(
                f"The chat template does not print the messages, so it is not one. {_REMEDY}"
            )
        return prompt

    def _render(
        self,
        turns: list[dict[str, Any]],
        variables: Mapping[str, Any] | None = None,
        *,
        as_parts: bool,
        generation_prompt: bool = True,
    ) -> str:
        if as_parts:
            turns = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in turns]
        usual = {"enable_thinking": True, **date_variables(datetime.now())}
        if self.reads("functions"):  # FireFunction's template fails without this.
            usual["functions"] = ""
        fixed = {
            "messages": turns,
            "bos_token": self.bos,
            "eos_token": self.eos,
            "add_generation_prompt": generation_prompt,
        }
        try:
            return self._template.render(usual | dict(variables or {}) | fixed)
        except TemplateLimitError:
            raise
        except jinja2.TemplateSyntaxError as error:
            raise TemplateRefusalError(
                f"The chat template is not valid Jinja at line {error.lineno}: {error.message} {_REMEDY}"
            ) from error
        except Exception as error:  # A template is a program, and can fail in any way.
            cause = str(error).rstrip(".")
            raise TemplateRefusalError(
                f"The chat template failed on these messages: {cause}. {_REMEDY}"
            ) from error

    def try_render(
        self,
        turns: list[dict[str, Any]],
        variables: Mapping[str, Any] | None = None,
        *,
        generation_prompt: bool = True,
        as_parts: bool | None = None,
    ) -> str:
        """Renders sample turns just as they are. Returns "" if the template refuses them."""
        as_parts = self._wants_parts if as_parts is None else as_parts
        try:
            return self._render(turns, variables, as_parts=as_parts, generation_prompt=generation_prompt)
        except TemplateRefusalError:
            return ""

    def _probe(self, *roles: str, as_parts: bool, text: str = _PROBE) -> str:
        """Renders one turn for each role, with `text` in the first. Returns "" if the template fails."""
        turns = [{"role": role, "content": "Hello" if index else text} for index, role in enumerate(roles)]
        return self.try_render(turns, as_parts=as_parts)

    @cached_property
    def _ignores_messages(self) -> bool:
        one, other = (self._probe("user", as_parts=self._wants_parts, text=text) for text in (_PROBE, "Hi"))
        return bool(one) and one == other

    @cached_property
    def _wants_parts(self) -> bool:
        """Whether the template prints content only from a list of parts, as some multimodal ones do."""
        return _PROBE not in self._probe("user", as_parts=False) and _PROBE in self._probe(
            "user", as_parts=True
        )

    @cached_property
    def part_separator(self) -> str:
        """The text that joins a message's parts. It is empty if the template can read parts itself."""
        as_parts = self._probe("user", as_parts=True)
        return "" if _PROBE in as_parts and not re.search(r"['\"]type['\"]", as_parts) else "\n"

    @cached_property
    def _takes_system_role(self) -> bool:
        return _PROBE in self._probe("system", "user", as_parts=self._wants_parts)


def template_of(model: "LlamaModel", source: str | None = None) -> ChatTemplate:
    """Returns a model's chat template, or the one in `source`, which is Jinja or "chatml"."""
    source = source or model.header.text("tokenizer.chat_template") or "chatml"
    bos, eos = (lossy_text(model.piece(token, special=True)) for token in (model.bos, model.eos))
    return ChatTemplate(CHATML if source == "chatml" else source, bos=bos, eos=eos)
