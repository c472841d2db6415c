"""Picks the likeliest tokens in a row of a drafter's logits."""

import ctypes
import math

import numpy as np
from numpy.typing import NDArray

from eagle3_gguf.kernels.backend import Kernels
from eagle3_gguf.llama.batch import Rows

MAX_GUESSES = 8
_MIN_PROBABILITY = 0.02  # A guess other than the first must be at least this likely.


class GuessPicker:
    """Picks guesses among the tokens that a drafter's head covers, which are the finite ones in `sample`.

    A pass empties the CPU's caches, after which each kind of NumPy call is slow to start. So our kernels do
    the picking where they are in use.
    """

    def __init__(self, sample: Rows, kernels: Kernels | None) -> None:
        known = sample != -np.inf
        self._tokens = np.flatnonzero(known | (not known.any())).astype(np.int32)
        self._native = kernels.likeliest if kernels else None
        self._chosen, self._probabilities = (ctypes.c_int32 * MAX_GUESSES)(), (ctypes.c_float * MAX_GUESSES)()
        self._scratch = np.empty(len(self._tokens) + 16, np.float32)
        arrays = (self._tokens.ctypes.data, len(self._tokens), self._scratch.ctypes.data)
        self._arguments = (*arrays, MAX_GUESSES, self._chosen, self._probabilities)

    def pick(self, logits: Rows, address: int) -> list[tuple[int, float]]:
        """Returns the first choice and any close rivals, in order. `address` is that of `logits`."""
        if self._native is None:
            return pick_among(self._tokens, logits.take(self._tokens))
        self._native(address, *self._arguments)
        return _with_close_rivals(*zip(self._chosen[:], self._probabilities[:], strict=True))


def _with_close_rivals(first: tuple[int, float], *rivals: tuple[int, float]) -> list[tuple[int, float]]:
    return [first, *[guess for guess in rivals if guess[1] >= _MIN_PROBABILITY]]


def guesses_from_top_k(tokens: list[float], probabilities: list[float], size: int) -> list[tuple[int, float]]:
    """Returns the guesses from a device's unsorted top-k of a head with `size` rows."""
    if not (all(0 <= each < size for each in tokens) and all(0 <= each <= 1.01 for each in probabilities)):
        return [(0, 0.0)]  # Broken weights must not harm the answer.
    ranked = sorted(zip(map(int, tokens), probabilities, strict=True), key=lambda guess: -guess[1])
    return _with_close_rivals(*ranked)


def pick_among(tokens: NDArray[np.int32], weights: Rows) -> list[tuple[int, float]]:
    """Returns the guesses among `tokens`. `weights` holds their logits, and is overwritten."""
    best = weights.argmax()
    if not math.isfinite(peak := weights.item(best)):  # Broken weights must not harm the answer.
        return [(tokens.item(best), 0.0)]
    total = float(np.exp(np.subtract(weights, peak, weights), weights).sum())
    guesses: list[tuple[int, float]] = []
    while not guesses or (weights.item(best) >= _MIN_PROBABILITY * total and len(guesses) < MAX_GUESSES):
        guesses.append((tokens.item(best), weights.item(best) / total))
        weights[best] = 0
        best = weights.argmax()
    return guesses
