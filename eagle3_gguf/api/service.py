"""Checks a request, and makes the sequences that will answer it."""

import math
import threading
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from typing import Any, TypeVar

from eagle3_gguf.api.chat_prompt import Chat, ChatWriter
from eagle3_gguf.api.lookup_hints import add_lookup_hints
from eagle3_gguf.api.openai.replies import ChatReply, CompletionReply
from eagle3_gguf.api.openai.requests import (
    MAX_CHOICES,
    ChatRequest,
    CompletionRequest,
    GenerationRequest,
    RequestError,
)
from eagle3_gguf.api.request_grammar import grammar_of
from eagle3_gguf.api.turn_boundaries import add_turn_boundaries
from eagle3_gguf.config.limits import MAX_INT32, MAX_SEED
from eagle3_gguf.config.sampling import ExtraSampling, Sampling
from eagle3_gguf.decoding.logits_processors import Hook, LogitsProcessors
from eagle3_gguf.decoding.reasoning_budget import ReasoningBudget
from eagle3_gguf.decoding.sequence import TokenSequence
from eagle3_gguf.llama.template_sandbox import TemplateLimitError
from eagle3_gguf.text.answer_parser import AnswerParser
from eagle3_gguf.text.grammars.matcher import Matcher, Vocabulary
from eagle3_gguf.text.prompter import Prompter, PromptTooLongError

_MAX_BIAS = 1e6  # This makes a token certain, and is still far from overflowing a float32.
_MAX_BIAS_KEY_CHARACTERS = 256

_Settings = TypeVar("_Settings", Sampling, ExtraSampling)


class TooManyTokensError(PromptTooLongError):
    """A prompt has `tokens` tokens, where at most `most` would leave room for an answer."""

    def __init__(self, message: str, tokens: int, most: int) -> None:
        super().__init__(message)
        self.tokens, self.most = tokens, most


@dataclass(frozen=True)
class Defaults:
    """The values for whatever a request leaves out. `fine` holds the less common sampling parameters."""

    sampling: Sampling = field(default_factory=Sampling)
    fine: ExtraSampling = field(default_factory=ExtraSampling)
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    template_variables: dict[str, Any] = field(default_factory=dict)
    reasoning_format: str = "auto"
    reasoning_budget: int = -1  # in tokens; -1 is no limit
    reasoning_budget_message: str = ""


def _overridden(settings: _Settings, request: GenerationRequest) -> _Settings:
    """Returns `settings` with the values that the request gives, except for the seed."""
    given = {each.name: getattr(request, each.name) for each in fields(settings) if each.name != "seed"}
    return replace(settings, **{name: value for name, value in given.items() if value is not None})


class Service:
    """Turns requests into replies, each of which holds the sequences that will answer it.

    The caller runs those sequences. The service runs no pass of the model, so any thread may call it. `name`
    is the model's name in replies.
    """

    def __init__(self, prompter: Prompter, name: str, defaults: Defaults) -> None:
        self.name, self.defaults = name, defaults
        self._prompter, self._model = prompter, prompter.model
        self._writer = ChatWriter(prompter.template, defaults.template_variables, defaults.reasoning_format)
        self._vocabulary: Vocabulary | None = None
        self._vocabulary_lock = threading.Lock()

    def chat(self, request: ChatRequest, edit_logits: Hook | None = None) -> ChatReply:
        """Prepares the reply to a chat request. `edit_logits` may change the logits before sampling."""
        if request.top_logprobs and not request.logprobs:
            raise RequestError("top_logprobs needs logprobs. Set that to true.", "top_logprobs")
        chat = self._writer.write(request)
        top_logprobs = (request.top_logprobs or 0) if request.logprobs else None
        processors = LogitsProcessors(
            top_logprobs=top_logprobs,
            shown=self._markers,
            edit_logits=edit_logits,
            reasoning_budget=self._budget(request, chat),
        )
        sequences = self._start(request, [self._prompter.tokenize_rendered(chat.prompt)], processors, chat)
        add_turn_boundaries(sequences, request, chat.prompt, self._prompter)
        parsers = [AnswerParser(chat.reasoning, chat.form) for _ in sequences]
        return ChatReply(request, self.name, self._model, sequences, parsers)

    def render(self, request: ChatRequest) -> str:
        """Returns the prompt that `chat` would use, without a BOS or EOS that the tokenizer adds."""
        return self._prompter.without_added_tokens(self._writer.write(request).prompt)

    def complete(
        self, request: CompletionRequest, edit_logits: Hook | None = None, should_halt: Hook | None = None
    ) -> CompletionReply:
        """Prepares the reply to a completion request. `should_halt` may end an answer before any token."""
        given: Any = request.prompt
        prompts = [given] if isinstance(given, str) or not given or isinstance(given[0], int) else given
        top_logprobs = (
            None if request.logprobs is None or request.logprobs is False else int(request.logprobs)
        )
        if request.best_of > request.n:
            raise RequestError(
                "best_of is not supported. Ask for n answers, and choose among them.", "best_of"
            )
        if request.echo and top_logprobs is not None:
            raise RequestError("The prompt's logprobs are not computed. Drop echo or logprobs.", "echo")
        if len(prompts) * request.n > MAX_CHOICES:
            raise RequestError(f"That makes over {MAX_CHOICES} answers. Lower n, or send fewer prompts.", "n")
        tokens = [self._prompter.tokenize(each, raw=True) if each != [] else [] for each in prompts]
        processors = LogitsProcessors(
            top_logprobs=top_logprobs, edit_logits=edit_logits, should_halt=should_halt
        )
        sequences = self._start(request, tokens, processors, None)
        texts = [each if isinstance(each, str) else self._prompter.detokenize(each) for each in prompts]
        return CompletionReply(request, self.name, self._model, sequences, texts)

    def _start(
        self,
        request: GenerationRequest,
        prompts: list[list[int]],
        processors: LogitsProcessors,
        chat: Chat | None,
    ) -> list[TokenSequence]:
        """Returns `request.n` sequences for each prompt. A prompt's sequences get consecutive seeds."""
        sampling = _overridden(self.defaults.sampling, request)
        extra_sampling = _overridden(self.defaults.fine, request)
        seed = sampling.seed if request.seed is None else request.seed
        limits = (
            request.n_predict,
            request.max_completion_tokens,
            request.max_tokens,
            self.defaults.max_tokens,
        )
        max_tokens = next(
            (min(limit, MAX_INT32) for limit in limits if limit is not None and limit != -1), None
        )
        stop = [request.stop] if isinstance(request.stop, str) else request.stop
        stop = list(filter(None, self.defaults.stop if stop is None else stop))
        matcher, bias = self._matcher(request, chat), self._bias(request)
        processors = replace(processors, bias=bias, shown=self._markers if matcher else processors.shown)
        try:
            sequences = [
                self._prompter.start(
                    tokens,
                    replace(sampling, seed=None if seed is None or seed == -1 else (seed + index) % MAX_SEED),
                    max_tokens,
                    stop,
                    cache_prompt=request.cache_prompt,
                    fine=extra_sampling,
                    steering=replace(processors, constraint=matcher.copy() if matcher else None),
                )
                for tokens in prompts
                for index in range(request.n)
            ]
        except PromptTooLongError as error:
            most = self._prompter.context_size - 1
            length = next(len(each) for each in prompts if len(each) > most)
            raise TooManyTokensError(str(error), length, most) from None
        add_lookup_hints(sequences, request, self._prompter)
        return sequences

    def _budget(self, request: ChatRequest, chat: Chat) -> ReasoningBudget | None:
        """Returns the limit on the answer's reasoning, or None if it has none."""
        limits = (
            request.reasoning_budget_tokens,
            request.thinking_budget_tokens,
            self.defaults.reasoning_budget,
        )
        if (tokens := next((limit for limit in limits if limit is not None and limit >= 0), None)) is None:
            return None
        reasoning, split, message = chat.reasoning, self._prompter.split, request.reasoning_budget_message
        message = self.defaults.reasoning_budget_message if message is None else message
        start, end = reasoning.marks.start, reasoning.marks.end
        return ReasoningBudget(
            tokens,
            start.encode(),
            ends=[tag.encode() for tag in (end, reasoning.call_opening) if tag],
            closing=split(message) + split(end),
            spell=partial(self._model.piece, special=True),
            spent=len(split(chat.prompt.rpartition(start)[2])) if reasoning.is_open else None,
        )

    def _matcher(self, request: GenerationRequest, chat: Chat | None) -> Matcher | None:
        if (grammar := grammar_of(request, chat)) is None:
            return None
        with self._vocabulary_lock:
            self._vocabulary = self._vocabulary or Vocabulary(self._model, self._markers)
        return self._vocabulary.matcher(grammar)

    def _bias(self, request: GenerationRequest) -> dict[int, float]:
        """Returns the bias for each token, from `logit_bias` and `ignore_eos`.

        As in llama-server, a key may be text instead of a token id, and a bias of false bans the token.
        """
        given = request.logit_bias
        biases: dict[int, float] = {}
        for key, bias in given.items() if isinstance(given, dict) else given:
            if len(str(key)) > _MAX_BIAS_KEY_CHARACTERS:
                raise RequestError(
                    f"A key of logit_bias is over {_MAX_BIAS_KEY_CHARACTERS} characters. Shorten it."
                )
            if isinstance(key, int) or (isinstance(given, dict) and key.removeprefix("-").isdecimal()):
                tokens = self._prompter.checked_ids([int(key)])
            else:
                tokens = self._prompter.split(key, parse_special=False)
            biases |= dict.fromkeys(
                tokens, -math.inf if bias is False else max(min(bias, _MAX_BIAS), -_MAX_BIAS)
            )
        return biases | dict.fromkeys(self._model.ending_tokens if request.ignore_eos else (), -math.inf)

    @cached_property
    def _markers(self) -> dict[int, bytes]:
        """The bytes of the control tokens that mark tool calls and reasoning.

        Control tokens usually print nothing, but the parser must see these.
        """
        return self._prompter.control_tokens_in(self._writer.markup())

    def describe_tools(self) -> str:
        """Returns a sentence that says whose prompt describes tools, and in which format calls are read."""
        try:
            return self._writer.tool_support.describe()
        except TemplateLimitError as error:
            return str(error)
