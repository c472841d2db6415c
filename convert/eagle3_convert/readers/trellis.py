"""Decodes the trellis code in which EXL3, exllamav3's format, stores a matrix.

The matrix is scaled along both axes, rotated in blocks of 128 x 128 by Hadamard transforms, and cut into
tiles of 16 x 16. A tile is a ring of bits. Each of its values is named by a window of 16 bits, called a
state, and a codebook maps the state to a number. The rate is how far the window moves for each value.
"""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

TILE = 16
BLOCK = 128
DEFAULT_CODEBOOK = "3inst"
# Each codebook starts by multiplying the state by a constant.
MULTIPLIERS = {DEFAULT_CODEBOOK: 89226354, "mcg": 0xCBAC1FED, "mul1": 0x83DCD12D}

_INPUTS_AT_ONCE = 512  # This many keep the work in the CPU's cache.

Floats = NDArray[np.float32]


@cache
def codebook_values(codebook: str) -> Floats:
    """Returns the number that each of the 65,536 states stands for. All are exact in float16."""
    mixed = np.arange(1 << 16, dtype=np.uint32) * np.uint32(MULTIPLIERS[codebook])
    if codebook == "mul1":
        byte_sums = mixed.view(np.uint8).reshape(-1, 4).sum(axis=1)
        exact = (1024 + byte_sums) * (887 / 131072) - 1329 / 128
    else:
        mixed += np.uint32(64248484 if codebook == DEFAULT_CODEBOOK else 0)
        halves = (mixed & np.uint32(0x8FFF8FFF) ^ np.uint32(0x3B603B60)).view(np.float16)
        exact = halves.reshape(-1, 2).sum(axis=1, dtype=np.float64)
    return np.asarray(exact).astype(np.float16).astype(np.float32)


@cache
def _windows(words: int) -> tuple[NDArray[np.intp], NDArray[np.uint32]]:
    """Locates each value's state in a tile of `words` 16-bit words.

    It returns two arrays of [input, output]: the word in which the state ends, and the bits of that word that
    come after it.
    """
    row, column = np.indices((TILE, TILE))
    # The values are stored in the order of a GPU's tensor cores, which only permutes the index's bits.
    place = (row & 1) | (row >> 3) << 1 | (column >> 3) << 2 | (row >> 1 & 3) << 3 | (column & 7) << 5
    end = (place + 1) * words // TILE
    return (end - 1) // 16, (-end % 16).astype(np.uint32)


def rotated_weights(trellis: NDArray[Any], codebook: str) -> Floats:
    """Returns the codebook values of a grid of tiles, as [inputs, outputs].

    `trellis` is [inputs / 16, outputs / 16, 16 x rate], in 16-bit words.
    """
    rows, columns, count = trellis.shape
    # The ring is read from the top of each little-endian 32-bit word, so each pair of words changes places.
    order = np.arange(count) ^ 1
    words = trellis.view(np.uint16).astype(np.uint32)
    pairs = words.take(np.roll(order, 1), axis=2) << 16 | words.take(order, axis=2)
    last_word, bits_after = _windows(count)
    states = pairs.take(last_word, axis=2)
    states >>= bits_after
    values = codebook_values(codebook).take(states.astype(np.uint16))
    return values.swapaxes(1, 2).reshape(rows * TILE, columns * TILE)


@cache
def _hadamard() -> Floats:
    """Returns Sylvester's Hadamard matrix, of ones and minus ones."""
    indices = np.arange(BLOCK)
    return np.where(np.bitwise_count(indices[:, None] & indices) % 2, -1, 1).astype(np.float32)


def decode_stripe(
    trellis: NDArray[Any], codebook: str, input_scales: Floats, output_scales: Floats
) -> Floats:
    """Returns the weights of one block of 128 outputs, as [outputs, inputs], from those outputs' tiles."""
    stripe = np.empty((BLOCK, len(input_scales)), np.float32)
    with np.errstate(all="ignore"):  # The writer reports values that are not finite.
        # Both transforms are normalised here, and the output scales are folded into the first of them.
        to_outputs = _hadamard() * (output_scales[:, None] / BLOCK)
        for start in range(0, len(input_scales), _INPUTS_AT_ONCE):
            stop = start + _INPUTS_AT_ONCE
            values = to_outputs @ rotated_weights(trellis[start // TILE : stop // TILE], codebook).T
            values = (values.reshape(-1, BLOCK) @ _hadamard()).reshape(BLOCK, -1)
            np.multiply(values, input_scales[start:stop], out=stripe[:, start:stop])
    return stripe
