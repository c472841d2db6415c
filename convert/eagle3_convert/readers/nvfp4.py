"""Decodes the NVFP4 matrices of a ModelOpt checkpoint, as they are read."""

import math
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.readers.weights import FLOAT_TYPES, Weight

_GROUP_SIZE = 16
_GROUP_SCALES, _MATRIX_SCALE = "_scale", "_scale_2"
_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
_VALUES = np.concatenate([_MAGNITUDES, -_MAGNITUDES])  # by E2M1 code


def with_nvfp4_decoded(weights: dict[str, Weight], name: str) -> dict[str, Weight]:
    """Returns the weights with each NVFP4 matrix as floats, and without its scales.

    A byte holds two codes, the low half first. Each group of a row has an FP8 scale, and the whole matrix has
    one more.
    """
    plain = dict(weights)
    for key, codes in weights.items():
        if not key.endswith(".weight") or key + _MATRIX_SCALE not in weights:
            continue
        scales, overall = plain.pop(key + _GROUP_SCALES, None), plain.pop(key + _MATRIX_SCALE)
        if not (
            scales
            and (codes.type, scales.type, len(scales.shape)) == ("U8", "F8_E4M3", 2)
            and codes.shape == (scales.shape[0], scales.shape[1] * _GROUP_SIZE // 2)
            and overall.type in FLOAT_TYPES
            and math.prod(overall.shape) == 1
        ):
            raise Eagle3Error(
                f"{key} in {name} is not NVFP4 as ModelOpt stores it, with an FP8 scale for each "
                f"{_GROUP_SIZE} values. Use its BF16 or FP8 release."
            )
        shape = (codes.shape[0], 2 * codes.shape[1])
        plain[key] = Weight(shape, "F32", partial(_read_rows, codes, scales, overall))
    return plain


def _read_rows(codes: Weight, scales: Weight, overall: Weight, start: int, stop: int) -> NDArray[Any]:
    pairs = codes.read_rows(start, stop)
    groups = _VALUES[np.stack([pairs & 15, pairs >> 4], axis=-1)].reshape(len(pairs), -1, _GROUP_SIZE)
    with np.errstate(all="ignore"):  # The writer reports values that are not finite.
        rows: NDArray[Any] = (
            groups * scales.read_rows(start, stop)[..., None] * overall.read_rows(0, 1).item()
        )
    return rows.reshape(len(pairs), -1)
