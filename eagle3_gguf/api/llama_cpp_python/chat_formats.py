"""Finds the handler for a `chat_format`. llama-cpp-python's handlers write the prompt, and we complete it."""

from collections.abc import Callable
from typing import Any

from eagle3_gguf.api.llama_cpp_python.errors import ArgumentError
from eagle3_gguf.api.openai.requests import ChatRequest
from eagle3_gguf.api.translation import validated
from eagle3_gguf.process.library import lib
from eagle3_gguf.text.prompter import Prompter

ChatHandler = Callable[..., Any]

OWN_TEMPLATE = "chat_template.default"  # This is llama-cpp-python's name for the GGUF's chat template.
FALLBACK_FORMAT = "llama-2"  # llama-cpp-python uses this for a GGUF that has no chat template.
_STORED = "chat_template."


def check_chat_handler(handler: object) -> None:
    """Refuses a handler for images or audio, which would call llama.cpp directly."""
    if hasattr(handler, "clip_model_path"):
        raise ArgumentError(
            f"chat_handler is a {type(handler).__name__}, and images and audio are not supported. "
            "Leave it out to chat in text."
        )


def registered_handler(name: str | None) -> ChatHandler | None:
    """Returns llama-cpp-python's handler of that name, or None if the name asks for a GGUF's template."""
    if name is None or str(name).startswith(_STORED):
        return None
    if str(name).startswith("functionary"):
        raise ArgumentError(
            f"chat_format {name!r} is not supported, because it needs a Hugging Face tokenizer. Leave it "
            "out, and tools will be called through the model's own chat template."
        )
    try:
        handler: ChatHandler = lib.llama_chat_format.get_chat_completion_handler(name)
    except lib.llama_chat_format.LlamaChatCompletionHandlerNotFoundException as error:
        raise ArgumentError(
            f"chat_format {name!r} is not one of llama-cpp-python's. Give one such as chatml or llama-3, or "
            "leave it out to use the model's own chat template."
        ) from error
    return handler


def handler_for(name: str | None, prompter: Prompter) -> ChatHandler | None:
    """Returns the handler of a `chat_format`, or None if the prompter's own template is to be used."""
    if name is None or name == OWN_TEMPLATE:
        return None
    if handler := registered_handler(name):
        return handler
    if not (source := prompter.model.header.text(f"tokenizer.{name}")):
        raise ArgumentError(f"chat_format is {name!r}, but the GGUF has no tokenizer.{name}. Leave it out.")
    formatter = lib.llama_chat_format.Jinja2ChatFormatter(source, prompter.eos, prompter.bos)
    stored: ChatHandler = formatter.to_chat_handler()
    return stored


def handler_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    """Returns a call's arguments as a handler takes them, and refuses messages that are not text."""
    messages, stop = arguments["messages"], arguments["stop"]
    # The handlers would drop an image, or fail on a malformed message with an error of their own.
    validated(ChatRequest, {"messages": messages})
    others = {name: value for name, value in arguments.items() if name != "self"}
    return others | {"stop": stop if isinstance(stop, str) else list(stop or ())}
