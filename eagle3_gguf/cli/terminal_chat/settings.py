"""Shows and changes a chat's settings, for `/set`."""

import json
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from eagle3_convert.errors import Eagle3Error
from eagle3_gguf.cli.template_options import warn_if_reasoning_is_fixed
from eagle3_gguf.cli.terminal_chat.conversation import Conversation
from eagle3_gguf.config.limits import check_max_tokens
from eagle3_gguf.config.sampling import Sampling
from eagle3_gguf.decoding.stopping import StoppingText

_DEFAULTS: dict[str, Any] = {"max_tokens": None, "stop": None} | asdict(Sampling())
_LISTS = ("stop", "dry_sequence_breakers")
# These are the names that llama.cpp's flags and Ollama's /set use.
_OTHER_NAMES = {
    "temp": "temperature",
    "n": "max_tokens",
    "n_predict": "max_tokens",
    "num_predict": "max_tokens",
}
_OLLAMA_SWITCHES = {"think": "reasoning on", "nothink": "reasoning off"}
_REASONING = {"on": True, "off": False, "auto": None}


def _values(conversation: Conversation) -> dict[str, Any]:
    thinking = (conversation.options.get("chat_template_kwargs") or {}).get("enable_thinking")
    reasoning = "auto" if thinking is None else "on" if thinking else "off"
    options = {name: conversation.options.get(name, default) for name, default in _DEFAULTS.items()}
    return {"system": conversation.system, "reasoning": reasoning} | options


def _shown(value: object) -> str:
    if isinstance(value, list | tuple):
        return json.dumps(value, ensure_ascii=False) if value else "none"
    return "none" if value is None else str(value)


def describe(conversation: Conversation) -> str:
    """Returns a line for each setting."""
    return "\n".join(f"{name:23}{_shown(value)}" for name, value in _values(conversation).items())


def _parsed(name: str, text: str) -> Any:
    """Returns a number, None or a list of strings. Other text is left for the checks to refuse."""
    if text == "none":
        return [] if name in _LISTS else None
    if name in _LISTS:
        with suppress(ValueError, RecursionError):
            if isinstance(value := json.loads(text), list | str):
                return [value] if isinstance(value, str) else value
        return [text]
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return text


def _set_reasoning(conversation: Conversation, text: str) -> None:
    if text not in _REASONING:
        raise Eagle3Error(f"reasoning is {text!r}. Give on, off or auto.")
    variables = dict(conversation.options.get("chat_template_kwargs") or {}, enable_thinking=_REASONING[text])
    if text == "auto":
        del variables["enable_thinking"]
    warn_if_reasoning_is_fixed(conversation.engine, variables)
    conversation.options["chat_template_kwargs"] = variables


def _set_option(conversation: Conversation, name: str, text: str) -> None:
    values = _values(conversation) | {name: _parsed(name, text)}
    Sampling.among(values)
    check_max_tokens(values["max_tokens"])
    StoppingText(values["stop"] or ())
    conversation.options[name] = values[name]


def change(conversation: Conversation, text: str) -> str:
    """Applies "NAME VALUE" to later replies, and returns a note. A value that is refused changes nothing."""
    given, *rest = _OLLAMA_SWITCHES.get(text, text).removeprefix("parameter ").split(maxsplit=1)
    name = given.lstrip("-").replace("-", "_").lower()
    name = _OTHER_NAMES.get(name, name)
    if name not in _values(conversation):
        raise Eagle3Error(
            f"{given} is not a setting that can change during a chat. /set lists those that can."
        )
    if not rest:
        raise Eagle3Error(f"{name} needs a value. It is now {_shown(_values(conversation)[name])}.")
    if name == "system":
        conversation.system = None if rest[0] == "none" else rest[0]
    elif name == "reasoning":
        _set_reasoning(conversation, rest[0])
    else:
        _set_option(conversation, name, rest[0])
    return f"{name} is now {_shown(_values(conversation)[name])}"
