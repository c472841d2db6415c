"""Finds the text that a grammar forces next, so that it can be drafted."""

import llguidance

from eagle3_convert.files.text import split_at_stray_bytes
from eagle3_gguf.drafters.grammar import Forced
from eagle3_gguf.llama.model import LlamaModel

# A grammar that forces more bytes than this at once is left alone, because finding them takes too long.
_MAX_FORCED_BYTES = 4096
_TOKENIZED_BYTES = 64  # These are enough to choose the first token.


class Scout:
    """A second llguidance matcher, which follows draft tokens ahead of the answer. It is a `GrammarScout`.

    If that matcher fails, the scout forces nothing and allows everything.
    """

    def __init__(
        self, native: llguidance.LLMatcher, tokenizer: llguidance.LLTokenizer, model: LlamaModel
    ) -> None:
        self._native, self._tokenizer, self._model = native, tokenizer, model
        self._ahead = 0  # the draft tokens that the matcher has consumed
        self._gave_up = False

    def copy(self) -> "Scout":
        return Scout(self._native.deep_copy(), self._tokenizer, self._model)

    @property
    def _has_failed(self) -> bool:
        return self._gave_up or self._native.is_error()

    def commit(self, tokens: list[int]) -> None:
        if self._ahead and not self._has_failed:
            self._native.rollback(self._ahead)
        self._ahead = 0
        if not self._has_failed:
            self._native.consume_tokens(tokens)

    def advance(self, token: int) -> bool:
        if self._has_failed:
            return True
        # An end-of-generation token is never drafted, since a round samples it at no extra cost.
        if token in self._model.ending_tokens or self._native.validate_tokens([token]) != 1:
            return False
        self._native.consume_token(token)
        self._ahead += 1
        return True

    def forced(self) -> Forced | None:
        if self._has_failed:
            return None
        data = self._native.compute_ff_bytes()
        self._gave_up = len(data) > _MAX_FORCED_BYTES
        text = split_at_stray_bytes(data[:_TOKENIZED_BYTES])[0]
        if not (text and isinstance(text, str)):
            return None
        # The model's tokenizer knows the usual spelling, but some tokenizers put a space before a text.
        for tokens in (self._model.tokenize(text, add_special=False), self._tokenizer.greedy_tokenize(text)):
            piece = self._tokenizer.decode_bytes(tokens[:1])
            if piece and data.startswith(piece):
                return Forced(tokens[0], len(piece) < len(data))
        return None
