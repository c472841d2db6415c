"""Finds where one token of the target's vocabulary spans several of the small model's, and the reverse."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import accumulate

from eagle3_gguf.drafters.small_model.vocabulary import Vocabulary

_MAX_TOKEN_BYTES = 32
# Of the tokens with one start, only the most frequent are examined. Few of them decide a sum of frequencies,
# but any may be the one that is under way.
_MAX_SUMMED, _MAX_OVERHANGS = 128, 1024
_CACHED_STARTS = 1 << 16
_MARKER, _MARKER_CHANCE = re.compile(rb"<[^<>\s]+>|\[[^][\s]+\]"), 0.5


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
            if (piece not in other.token_of or piece.isspace()) and len(piece) <= _MAX_TOKEN_BYTES
        )

    def cut_after(self, start: bytes, examined: int) -> Iterator[int]:
        """Yields the tokens that begin with `start`, and in which the other vocabulary ends a token there."""
        first, end = (bisect_left(self._pieces, start + rest) for rest in (b"\0", b"\xff" * _MAX_TOKEN_BYTES))
        for token in sorted(map(self._one.token_of.__getitem__, self._pieces[first:end]))[:examined]:
            parts = self._split(self._one.pieces[token])
            if start in accumulate([self._other.pieces[part] for part in parts[:-1]]):
                yield token


class Seams:
    """Answers two questions about the bytes at which a token has just ended, and remembers the answers."""

    def __init__(self, target: Vocabulary, drafter: Vocabulary) -> None:
        self._target, self._drafter = target, drafter
        # Markers such as </think> come last in a vocabulary, but a model whose template has them uses them.
        template = target.model.header.text("tokenizer.chat_template").encode(errors="replace")
        self._markers = {marker for marker in _MARKER.findall(template) if marker in target.token_of}
        self._targets = _CutTokens(target, drafter, self._split_roughly)
        self._drafters = _CutTokens(drafter, target, target.split_unfinished)
        self.goes_on = lru_cache(_CACHED_STARTS)(self._goes_on)
        self.overhangs = lru_cache(_CACHED_STARTS)(self._overhangs)

    def _split_roughly(self, piece: bytes) -> list[int]:
        drafter = self._drafter
        return drafter.split_unfinished(piece) if piece.endswith(b"\n") else drafter.split_greedily(piece)

    def _goes_on(self, start: bytes) -> float:
        """Returns the chance that the target's token is longer than `start`, which the small model wrote."""
        if any(marker.startswith(start) and marker != start for marker in self._markers):
            return _MARKER_CHANCE
        whole, longer = (
            self._target.token_of.get(start),
            sum(map(_frequency, self._targets.cut_after(start, _MAX_SUMMED))),
        )
        return longer and longer / (longer + (0 if whole is None else _frequency(whole)))

    def _overhangs(self, start: bytes) -> list[int]:
        """Returns the small model's tokens that may be under way when the target has written `start`."""
        return list(self._drafters.cut_after(start, _MAX_OVERHANGS))
