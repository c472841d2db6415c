"""Finds where one token of the target's vocabulary spans several of the small model's, and the reverse."""

import re
from bisect import bisect_left
from collections.abc import Callable
from functools import lru_cache
from heapq import nlargest
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from eagle3_gguf.drafters.small_model.vocabulary import MAX_TOKEN_BYTES, Vocabulary
from eagle3_gguf.llama.batch import Rows

_MAX_SUMMED = 128  # Of the tokens with one start, only this many of the most frequent are weighed.
_MAX_HEALING_TOKENS = 8
_CACHED_STARTS = 1 << 14
_MARKER = re.compile(rb"<[^<>\s]+>|\[[^][\s]+\]")
_EVEN_CHANCE = 0.5
_MAX_RECENT_TOKENS, _MAX_RECENT_STARTS = 2048, 512


def _frequency(token: int) -> float:
    """Returns a rough relative frequency. Tokenizers number their tokens from the most frequent down."""
    return float((token + 256) ** -1.3)


class _CutTokens:
    """The tokens of one vocabulary that another writes in parts. `split` gives the other's tokens."""

    def __init__(self, one: Vocabulary, other: Vocabulary, split: Callable[[bytes], list[int]]) -> None:
        self._one, self._other, self._split = one, other, split
        # A tokenizer may cut white space even if it has a token for all of it.
        self._pieces = sorted(
            piece
            for piece in one.token_of
            if (piece not in other.token_of or piece.isspace()) and len(piece) <= MAX_TOKEN_BYTES
        )
        self._tokens = np.array([one.token_of[piece] for piece in self._pieces], np.intp)

    def longer_than(self, start: bytes) -> NDArray[np.intp]:
        """Returns the tokens that begin with `start` and go on."""
        first, end = (bisect_left(self._pieces, start + rest) for rest in (b"\0", b"\xff" * MAX_TOKEN_BYTES))
        return self._tokens[first:end]

    def is_cut_after(self, start: bytes, token: int) -> bool:
        """Returns whether the other vocabulary ends a token after the `start` of this one."""
        parts = self._split(self._one.pieces[token])
        return start in accumulate([self._other.pieces[part] for part in parts[:-1]])


class TokenBoundaries:
    """Knows where a token of one vocabulary is likely to run on past the end of a token of the other."""

    def __init__(self, target: Vocabulary, drafter: Vocabulary) -> None:
        self._target, self._drafter = target, drafter
        # Markers such as </think> come last in a vocabulary, but a model whose template has them uses them.
        template = target.model.chat_template.encode(errors="replace")
        self._markers = {marker for marker in _MARKER.findall(template) if marker in target.token_of}
        self._target_cuts = _CutTokens(target, drafter, self._split_roughly)
        self._drafter_cuts = _CutTokens(drafter, target, target.split_unfinished)
        self._usual_chance = lru_cache(_CACHED_STARTS)(self._chance_by_frequency)
        self._recent_starts: set[bytes] = set()

    def _split_roughly(self, piece: bytes) -> list[int]:
        drafter = self._drafter
        return drafter.split_unfinished(piece) if piece.endswith(b"\n") else drafter.split_greedily(piece)

    def note_used(self, tokens: list[int]) -> None:
        """Takes the target's latest tokens. Even a rare one is likely to come again soon, as names do."""
        if len(self._recent_starts) > _MAX_RECENT_STARTS:
            self._recent_starts.clear()
        for token in tokens[-_MAX_RECENT_TOKENS:]:
            piece = self._target.pieces[token]
            if piece not in self._drafter.token_of:
                parts = self._drafter.split_unfinished(piece)[:-1]
                self._recent_starts.update(accumulate([self._drafter.pieces[part] for part in parts]))

    def extension_chance(self, start: bytes) -> float:
        """Returns the chance that the target's token is longer than `start`, which the small model wrote."""
        return max(self._usual_chance(start), _EVEN_CHANCE * (start in self._recent_starts))

    def _chance_by_frequency(self, start: bytes) -> float:
        token_of = self._target.token_of
        # Where a number is cut depends on all its digits, so no single token can show that.
        is_short_number = start[-1:].isdigit() and start + b"0" in token_of
        if is_short_number or any(marker.startswith(start) and marker != start for marker in self._markers):
            return _EVEN_CHANCE
        tokens = np.sort(self._target_cuts.longer_than(start))[:_MAX_SUMMED].tolist()
        longer = sum(_frequency(token) for token in tokens if self._target_cuts.is_cut_after(start, token))
        return longer and longer / (longer + (_frequency(token_of[start]) if start in token_of else 0))

    def healing_tokens(self, start: bytes, logits: Rows, least: float) -> list[int]:
        """Returns the small model's tokens that may be under way when the target has written `start`.

        They are among the likeliest by `logits`, and none has a logit below `least`.
        """
        if not len(tokens := self._drafter_cuts.longer_than(start)):
            return []
        likely = nlargest(_MAX_HEALING_TOKENS, tokens[logits[tokens] >= least].tolist(), key=logits.item)
        return [token for token in likely if self._drafter_cuts.is_cut_after(start, token)]
