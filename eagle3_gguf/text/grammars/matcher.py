"""Follows an answer through a grammar. Its work for each token is bounded, and it never aborts."""

from collections.abc import Mapping
from typing import Any

import llguidance
import numpy as np
from numpy.typing import NDArray

from eagle3_convert.errors import Eagle3Error
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.process.deep_stack import call_on_deep_stack

_SPECIAL = b"\xff"  # llguidance's mark for a token that is not text
# A GBNF grammar goes a character at a time, so one mask takes many steps. This many are about 0.2 s.
_LIMITS = llguidance.LLParserLimits(step_max_items=4_000_000, verbose_errors=False)


class _Tokens:
    """What llguidance's `TokenizerWrapper` reads."""

    bos_token_id = None

    def __init__(self, model: LlamaModel, shown: Mapping[int, bytes]) -> None:
        self.eos_token_id = model.ending_tokens[0]
        self.tokens = [
            shown.get(token) or model.in_answer(token) or _SPECIAL + model.piece(token, special=True)
            for token in range(model.vocabulary_size)
        ]
        self._single_bytes = {piece[0]: token for token, piece in enumerate(self.tokens) if len(piece) == 1}

    def __call__(self, text: bytes) -> list[int]:
        return [self._single_bytes[byte] for byte in text if byte in self._single_bytes]


class Vocabulary:
    """Slow to make, so keep it. `shown` are the control tokens that an answer prints."""

    def __init__(self, model: LlamaModel, shown: Mapping[int, bytes]) -> None:
        if not model.ending_tokens:
            raise Eagle3Error(
                f"{model.header.name} has no token that ends an answer. Use it with no grammar."
            )
        self._endings = model.ending_tokens
        wrapper = llguidance.TokenizerWrapper(_Tokens(model, shown))
        self._tokenizer = llguidance.LLTokenizer(wrapper, eos_token=self._endings)

    def _compile(self, grammar: str) -> llguidance.LLMatcher:
        source = llguidance.LLMatcher.grammar_from_lark(grammar)
        native = llguidance.LLMatcher(self._tokenizer, source, log_level=0, limits=_LIMITS)
        native.compute_bitmask()  # so that a grammar that can't start fails now, and not in a shared pass
        return native

    def matcher(self, grammar: str) -> "Matcher":
        native = call_on_deep_stack(lambda: self._compile(grammar))
        if native.is_error():
            raise Eagle3Error(
                f"The schema or grammar can't be used: {_cause(native)}. Correct or simplify it."
            )
        return Matcher(native, frozenset(self._endings))


def _cause(native: Any) -> str:
    """Without the place in our own grammar, which the user has never seen."""
    first: str = native.get_error().partition("\n")[0].replace("NoExtensionBias", "no token fits it")
    return (first.partition("): ")[2] if first.startswith("at ") else first)[:300].rstrip(".: ")


class Matcher:
    def __init__(self, native: llguidance.LLMatcher, endings: frozenset[int]) -> None:
        self._native, self._endings = native, endings

    def copy(self) -> "Matcher":
        return Matcher(self._native.deep_copy(), self._endings)

    def allows(self, token: int) -> bool:
        if token in self._endings:
            return self._native.is_accepting()
        return self._native.validate_tokens([token]) == 1

    def forbidden(self) -> NDArray[np.bool_]:
        allowed = self._native.compute_logit_bias()
        self._check()
        forbidden: NDArray[np.bool_] = np.frombuffer(allowed, np.uint8) == 0
        return forbidden

    def accept(self, token: int) -> None:
        if token not in self._endings:
            self._native.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._native.is_error():
            raise Eagle3Error(
                f"The schema or grammar can't go on ({_cause(self._native)}). Correct or simplify it."
            )
