"""Translates llama-cpp-python's calls into OpenAI's requests, and the replies back."""

from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from typing import Any, TypeVar

from eagle3_gguf.api.openai.replies import Reply
from eagle3_gguf.api.openai.requests import ChatRequest, CompletionRequest, NamedTool, RequestError
from eagle3_gguf.api.reply import Json
from eagle3_gguf.api.service import Defaults, Service
from eagle3_gguf.api.translation import validated
from eagle3_gguf.decoding.logits_processors import Hook
from eagle3_gguf.decoding.sequence import TokenSequence
from eagle3_gguf.results import Piece
from eagle3_gguf.text.prompter import Prompter

_Request = TypeVar("_Request", ChatRequest, CompletionRequest)


def _request(kind: type[_Request], arguments: Json) -> _Request:
    """Builds a request from a method's arguments, and refuses any that are not valid."""
    limit, grammar = arguments["max_tokens"], arguments["grammar"]
    changes = {
        "max_tokens": None if isinstance(limit, int) and limit <= 0 else limit,
        "top_logprobs": arguments.get("top_logprobs") if arguments["logprobs"] else None,
        "mirostat": arguments["mirostat_mode"],
        "grammar": getattr(grammar, "_grammar", grammar),  # A `LlamaGrammar` only holds GBNF text.
        "logit_bias": {
            str(token): False if bias == float("-inf") else bias
            for token, bias in dict(arguments["logit_bias"] or {}).items()
        },
    }
    return validated(kind, arguments | changes)


def _chain_processors(processors: Hook | Iterable[Hook] | None) -> Hook | None:
    """Returns one hook that applies the logits processors in order, or None if there are none."""
    if not processors:
        return None
    if callable(processors):
        return processors
    return lambda tokens, logits: reduce(lambda edited, edit: edit(tokens, edited), processors, logits)


def _with_tools(arguments: Json) -> Json:
    """Translates the older `functions` and `function_call` into `tools` and `tool_choice`."""
    functions, call = arguments["functions"], arguments["function_call"]
    return arguments | {
        "functions": None,
        "tools": arguments["tools"] or [{"function": function} for function in functions or ()],
        "tool_choice": arguments["tool_choice"] or ({"function": call} if isinstance(call, dict) else call),
    }


class Adapter:
    """Answers llama-cpp-python's calls, whose arguments come as a dict.

    `run` yields a sequence's pieces as they are generated, and `run_to_end` returns them all at once.
    """

    def __init__(
        self, prompter: Prompter, name: str, run: Callable[[TokenSequence], Iterable[Piece]],
        run_to_end: Callable[[TokenSequence], list[Piece]],
    ) -> None:  # fmt: skip
        self._service = Service(prompter, name, Defaults(reasoning_format="none"))
        self._model, self._run, self._run_to_end = prompter.model, run, run_to_end

    def complete(self, arguments: Json) -> Json | Iterator[Json]:
        request = _request(CompletionRequest, arguments)
        if not isinstance(request.prompt, str) and not all(isinstance(each, int) for each in request.prompt):
            raise RequestError("The prompt is a list of prompts. Give one, as text or token ids.")
        if not request.prompt and self._model.bos >= 0:
            request.prompt = [self._model.bos]
        hooks = _chain_processors(arguments["logits_processor"]), arguments["stopping_criteria"] or None
        return self._answer(self._service.complete(request, *hooks))

    def chat(self, arguments: Json) -> Json | Iterator[Json]:
        request = _request(ChatRequest, _with_tools(arguments))
        reply = self._service.chat(request, _chain_processors(arguments["logits_processor"]))
        return self._answer(reply, bool(arguments["functions"]) or isinstance(request.tool_choice, NamedTool))

    def tokens(self, arguments: Json) -> Iterator[int]:
        """Yields the tokens of a completion that has no limit, given the arguments of `Llama.generate`."""
        request = _request(
            CompletionRequest, arguments | {"max_tokens": None, "logprobs": None, "logit_bias": None}
        )
        criteria, halted = arguments["stopping_criteria"], False

        def should_halt(*state: Any) -> bool:
            nonlocal halted
            return (halted := bool(criteria(*state)))

        edit_logits = _chain_processors(arguments["logits_processor"])
        (sequence,) = self._service.complete(
            request, edit_logits, should_halt if criteria else None
        ).sequences
        for piece in self._run(sequence):
            # Halting ends the sequence with an EOS that the model did not write.
            yield from piece.tokens[:-1] if halted else piece.tokens

    def _answer(self, reply: Reply, with_function_call: bool = False) -> Json | Iterator[Json]:
        (sequence,) = reply.sequences
        if reply.request.stream:
            chunks = (chunk for piece in self._run(sequence) for chunk in reply.chunks(0, [piece]))
            shaped = (_in_llama_cpp_shape(chunk, reply.request.model, with_function_call) for chunk in chunks)
            return _with_separate_last_chunk(shaped)
        whole = _in_llama_cpp_shape(
            reply.whole([self._run_to_end(sequence)]), reply.request.model, with_function_call
        )
        del whole["usage"]["prompt_tokens_details"]
        for count in ("completion_tokens", "total_tokens"):  # llama-cpp-python does not count the EOS.
            whole["usage"][count] -= self._model.ends_answer(sequence.tokens[-1])
        return whole


def _with_separate_last_chunk(chunks: Iterable[Json]) -> Iterator[Json]:
    """Moves a completion's finish reason to an empty chunk, since chat handlers ignore that chunk's text."""
    for chunk in chunks:
        (choice,) = chunk["choices"]
        if choice["finish_reason"] and choice.get("text"):
            yield chunk | {"choices": [choice | {"finish_reason": None}]}
            yield chunk | {"choices": [choice | {"text": "", "logprobs": None}]}
        else:
            yield chunk


def _in_llama_cpp_shape(reply: Json, name: str | None, with_function_call: bool) -> Json:
    """Edits a reply or a chunk where llama-cpp-python's differs from the server's."""
    reply.pop("timings", None)
    (choice,) = reply["choices"]
    message: dict[str, Any] = choice.get("message", choice.get("delta", {}))
    if "delta" in choice and "role" in message:
        del message["content"]
    if with_function_call and "tool_calls" in message:
        message["function_call"] = message["tool_calls"][0]["function"]
    if "text" in choice and choice["logprobs"]:
        del choice["logprobs"]["content"]
    return reply | {"model": name or reply["model"]}
