"""Stacks MXFP4 experts into one GGUF tensor, bit for bit."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.readers.manifest import TensorEntry
from eagle3_convert.readers.weights import ENCODED, EXPONENT_TYPES, Weight

GROUP_SIZE = 32  # the number of values that one scale covers
_NOT_A_NUMBER = 255


def stored_entries(name: str, rows: int, columns: int) -> list[TensorEntry]:
    """Lists the two tensors in which a checkpoint stores one expert's matrix, for `check_manifest`."""
    return [
        TensorEntry(f"{name}.weight", "", (rows, columns // 2), stored_as=("I8", "U8")),
        TensorEntry(f"{name}.scale", "", (rows, columns // GROUP_SIZE), stored_as=EXPONENT_TYPES),
    ]


def stacked(weights: dict[str, Weight], names: Sequence[str], checkpoint: str) -> Weight:
    """Returns the named experts' matrices as one weight, whose rows are experts in the GGUF's encoding."""

    def read_expert(name: str) -> NDArray[Any]:
        exponents = weights[f"{name}.scale"].read().reshape(-1, 1)
        if (exponents == _NOT_A_NUMBER).any():
            raise Eagle3Error(f"{name}.scale in {checkpoint} holds NaN. Download the checkpoint again.")
        # A checkpoint's byte holds two adjacent values. llama.cpp's holds two that are half a group apart.
        pairs = weights[f"{name}.weight"].read().view(np.uint8).reshape(-1, GROUP_SIZE // 2)
        codes = np.empty((len(pairs), GROUP_SIZE), np.uint8)
        codes[:, 0::2], codes[:, 1::2] = pairs & 15, pairs >> 4
        return np.hstack([exponents, codes[:, : GROUP_SIZE // 2] | codes[:, GROUP_SIZE // 2 :] << 4])

    rows, packed_columns = weights[f"{names[0]}.weight"].shape
    return Weight(
        (len(names), rows, 2 * packed_columns),
        ENCODED,
        lambda start, stop: np.stack([read_expert(name) for name in names[start:stop]]),
    )
