"""Turns text and messages into tokens, and tokens into a sequence that is ready to run."""

from collections.abc import Iterable, Mapping
from typing import Any

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.files.text import lossy_text
from eagle3_gguf.config.limits import check_max_tokens
from eagle3_gguf.config.sampling import ExtraSampling, Sampling
from eagle3_gguf.decoding.logits_processors import LogitsProcessors
from eagle3_gguf.decoding.sequence import TokenSequence
from eagle3_gguf.decoding.stopping import StoppingText
from eagle3_gguf.llama.chat_template import TemplateMessage, template_of
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.process.forks import check_fork, watched_lock

Prompt = str | Iterable[TemplateMessage] | Iterable[int]

# Text with more characters than this for each token of the context is refused without being tokenized.
_MAX_CHARACTERS_PER_TOKEN = 256


class PromptTooLongError(Eagle3Error, ValueError):
    """The prompt leaves no room for an answer. It is a `ValueError` too, as in llama-cpp-python."""


class Prompter:
    """Tokenizes prompts for one model, and starts sequences from them.

    It reads only the model's vocabulary, so other threads may use it during a pass. `template` is Jinja
    source, or "chatml", and replaces the model's own chat template.
    """

    def __init__(self, model: LlamaModel, context_size: int, template: str | None = None) -> None:
        self.model, self.context_size = model, context_size
        self.lock = watched_lock()  # The model is not closed while this is held.
        self.template = template_of(model, template)
        self.bos, self.eos = self.template.bos, self.template.eos

    def tokenize(
        self, prompt: Prompt, *, system: str | None = None, raw: bool = False,
        variables: Mapping[str, Any] | None = None,
    ) -> list[int]:  # fmt: skip
        """Returns the tokens of a user's message, of a list of messages, or of token ids.

        With `raw`, text is tokenized as it is, with no chat template. `variables` are for the template.
        """
        if variables is not None and not isinstance(variables, Mapping):
            raise Eagle3Error(f"chat_template_kwargs is {type(variables).__name__}. Give a dict.")
        if raw and variables:
            raise Eagle3Error("chat_template_kwargs needs the chat template, which raw turns off. Drop one.")
        if raw and system is not None:
            raise Eagle3Error("--system needs the chat template, which --raw turns off. Drop one of them.")
        if isinstance(prompt, str) and raw:
            return self._tokenize(prompt)
        if isinstance(prompt, bytes) or not isinstance(prompt, Iterable):
            raise Eagle3Error(f"The prompt is {type(prompt).__name__}. Give text, messages or token ids.")
        items: list[Any] = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
        if items and all(hasattr(item, "__index__") for item in items):
            if system is not None or variables:
                raise Eagle3Error(
                    "Token ids are used as they are. Give them with no system text or chat_template_kwargs."
                )
            return self.checked_ids(items)
        if raw:
            raise Eagle3Error("Messages need the chat template, which raw=True turns off. Give text instead.")
        turns = [{"role": "system", "content": system}, *items] if system is not None else items
        return self.tokenize_rendered(self.template.render(turns, variables))

    def checked_ids(self, tokens: Iterable[int]) -> list[int]:
        """Returns the ids as a list, and refuses any that is outside the vocabulary."""
        ids, size = [int(token) for token in tokens], self.model.vocabulary_size
        if not all(0 <= token < size for token in ids):
            raise Eagle3Error(f"Token ids must run from 0 to {size - 1}.")
        return ids

    def tokenize_rendered(self, text: str) -> list[int]:
        """Tokenizes a chat template's output, without doubling a BOS or EOS that the tokenizer adds."""
        return self._tokenize(self.without_added_tokens(text))

    def without_added_tokens(self, text: str) -> str:
        """Returns a chat template's output without the BOS or EOS that the tokenizer will add itself."""
        text = text.removeprefix(self.bos) if self.model.adds_bos else text
        return text.removesuffix(self.eos) if self.model.adds_eos else text

    def _tokenize(self, text: str) -> list[int]:
        if len(text) > self.context_size * _MAX_CHARACTERS_PER_TOKEN:
            raise self._too_long(f"{len(text)} characters")
        return self.split(text, add_special=True)

    def split(self, text: str, *, add_special: bool = False, parse_special: bool = True) -> list[int]:
        """Returns the tokens of any text, whether or not they would fit in the context."""
        check_fork()
        with self.lock:
            return self.model.tokenize(text, add_special=add_special, parse_special=parse_special)

    def detokenize(self, tokens: Iterable[int]) -> str:
        """Returns the text of the tokens, with control tokens spelled out."""
        pieces = [self.model.piece(token, special=True) for token in self.checked_ids(tokens)]
        return lossy_text(b"".join(pieces))

    def control_tokens_in(self, markup: Iterable[str]) -> dict[int, bytes]:
        """Returns the spelling of each token in `markup` that prints nothing in an answer, nor ends it."""
        model, tokens = self.model, self.split(" ".join(markup))
        return {token: model.piece(token, special=True) for token in tokens if model.in_answer(token) == b""}

    def _too_long(self, size: str) -> Eagle3Error:
        trained = self.model.trained_context
        remedy = f"Shorten it, or raise -c (in Python, the context size) up to the model's {trained} tokens"
        if self.context_size >= trained:
            remedy = f"Shorten it. It does not help to raise -c, since the model was trained on {trained}"
        return PromptTooLongError(
            f"The prompt has {size}, which leaves no room for an answer in a context of {self.context_size}. "
            f"{remedy}."
        )

    def start(
        self, tokens: list[int], sampling: Sampling, max_tokens: int | None, stop: str | Iterable[str] | None,
        *, cache_prompt: bool, fine: ExtraSampling | None = None, steering: LogitsProcessors | None = None,
    ) -> TokenSequence:  # fmt: skip
        """Returns a sequence that is ready for prefill, and refuses a prompt that is empty or too long.

        With no `max_tokens`, or a negative one, the answer may fill the context. `fine` holds the less common
        sampling parameters, and `steering` the logits processors.
        """
        check_max_tokens(max_tokens)
        text, limit = StoppingText(() if stop is None else stop), self.context_size
        if not tokens:
            raise Eagle3Error("The prompt is empty. Give some text to continue.")
        if len(tokens) >= limit:
            raise self._too_long(f"{len(tokens)} tokens")
        if max_tokens is not None and max_tokens >= 0:
            limit = min(limit, len(tokens) + max_tokens)
        check_fork()
        with self.lock:
            return TokenSequence(
                self.model,
                tokens,
                sampling,
                text,
                limit,
                fine=fine,
                steering=steering,
                cache_prompt=cache_prompt,
            )
