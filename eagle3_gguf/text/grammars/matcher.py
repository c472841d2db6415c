"""Follows an answer through a grammar, token by token, with llguidance.

The work for each token is bounded, and a grammar that fails raises an error instead of aborting the process.
"""

from collections.abc import Mapping
from typing import Any

import llguidance
import numpy as np
from numpy.typing import NDArray

from eagle3_convert.errors import Eagle3Error
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.process.deep_stack import call_on_deep_stack
from eagle3_gguf.text.grammars.scout import Scout

_SPECIAL = b"\xff"  # llguidance takes a token that starts with this byte as a control token.
# A GBNF grammar advances a character at a time, so one token mask takes many steps. These take about 0.2 s.
_LIMITS = llguidance.LLParserLimits(step_max_items=4_000_000, verbose_errors=False)
# A scout computes no masks. Its limits cut short the search in a grammar that forces endless text.
_SCOUT_LIMITS = llguidance.LLParserLimits(
    step_max_items=20_000, max_lexer_states=20_000, verbose_errors=False
)


class _Tokens:
    """Presents a model's vocabulary in the shape that llguidance's `TokenizerWrapper` reads."""

    bos_token_id = None

    def __init__(self, model: LlamaModel, shown: Mapping[int, bytes]) -> None:
        self.eos_token_id = model.ending_tokens[0]
        self.tokens = [
            shown.get(token) or model.in_answer(token) or _SPECIAL + model.piece(token, special=True)
            for token in range(model.vocabulary_size)
        ]
        self._single_bytes = {piece[0]: token for token, piece in enumerate(self.tokens) if len(piece) == 1}

    def __call__(self, text: bytes) -> list[int]:
        """Tokenizes `text` with one token for each byte."""
        return [self._single_bytes[byte] for byte in text if byte in self._single_bytes]


class Vocabulary:
    """A model's vocabulary as llguidance indexes it. It is slow to build, so keep it between requests.

    `shown` gives the bytes of the control tokens that an answer prints, such as `<tool_call>`.
    """

    def __init__(self, model: LlamaModel, shown: Mapping[int, bytes]) -> None:
        if not model.ending_tokens:
            raise Eagle3Error(
                f"{model.header.name} has no token that ends an answer. Use it with no grammar."
            )
        self._model, self._endings = model, model.ending_tokens
        wrapper = llguidance.TokenizerWrapper(_Tokens(model, shown))
        self._tokenizer = llguidance.LLTokenizer(wrapper, eos_token=self._endings)

    def _compile(self, grammar: str) -> tuple[llguidance.LLMatcher, llguidance.LLMatcher]:
        """Returns a matcher for the answer, and another for its scout."""
        source = llguidance.LLMatcher.grammar_from_lark(grammar)
        native = llguidance.LLMatcher(self._tokenizer, source, log_level=0, limits=_LIMITS)
        # A grammar that allows no first token must fail now, and not in a pass that other requests share.
        native.compute_bitmask()
        return native, llguidance.LLMatcher(self._tokenizer, source, log_level=0, limits=_SCOUT_LIMITS)

    def matcher(self, grammar: str) -> "Matcher":
        """Compiles a grammar from `Rules.grammar`, and refuses one that llguidance cannot use."""
        native, scouting = call_on_deep_stack(lambda: self._compile(grammar))
        if native.is_error():
            raise Eagle3Error(
                f"The schema or grammar can't be used: {_cause(native)}. Correct or simplify it."
            )
        return Matcher(native, frozenset(self._endings), Scout(scouting, self._tokenizer, self._model))


def _cause(native: Any) -> str:
    """Returns llguidance's error without its position, since the user never sees the generated grammar."""
    first: str = native.get_error().partition("\n")[0].replace("NoExtensionBias", "no token fits it")
    if "symbols.len()" in first:  # llguidance reports this limit only by failing an assertion.
        return "it is over the limit of about 65,000 symbols, of which each literal character takes one"
    return (first.partition("): ")[2] if first.startswith("at ") else first)[:300].rstrip(".: ")


class Matcher:
    """Tracks one answer's position in a grammar. It is the `Constraint` of a sequence's logits processors."""

    def __init__(
        self, native: llguidance.LLMatcher, endings: frozenset[int], scout: Scout | None = None
    ) -> None:
        self._native, self._endings, self._scout = native, endings, scout

    def copy(self) -> "Matcher":
        return Matcher(self._native.deep_copy(), self._endings, self._scout)

    def scout(self) -> Scout | None:
        """Returns a scout at the start of the grammar, with which the planner drafts forced text."""
        return self._scout.copy() if self._scout else None

    def allows(self, token: int) -> bool:
        """Returns whether `token` may come next. An end-of-generation token needs a complete match."""
        if token in self._endings:
            return self._native.is_accepting()
        return self._native.validate_tokens([token]) == 1

    def forbidden(self) -> NDArray[np.bool_]:
        """Returns a mask over the vocabulary that is true for each token that may not come next."""
        allowed = self._native.compute_logit_bias()
        self._raise_if_failed()
        forbidden: NDArray[np.bool_] = np.frombuffer(allowed, np.uint8) == 0
        return forbidden

    def accept(self, token: int) -> None:
        """Advances past `token`."""
        if token not in self._endings:
            self._native.consume_token(token)
        self._raise_if_failed()

    def _raise_if_failed(self) -> None:
        if self._native.is_error():
            raise Eagle3Error(
                f"The schema or grammar can't go on ({_cause(self._native)}). Correct or simplify it."
            )
