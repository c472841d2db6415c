"""Undoes a checkpoint's quantisation as its weights are read: FP8 here, and EXL3 through `exl3.py`."""

import math
import re
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.readers.config import CheckpointConfig
from eagle3_convert.readers.exl3 import with_exl3_decoded
from eagle3_convert.readers.weights import EXPONENT_TYPES, FLOAT_TYPES, FP8_TYPES, Weight

_SCALES = ("_scale", "_scale_inv")  # Both are multipliers, despite the second's name.
_ACTIVATION_SCALES = re.compile(r".*\.(input|k|v|kv|q|prob|output)_scale")
_OTHER_FORMATS = re.compile(
    r".*\.(weight_scale_2|weight_packed|weight_global_scale|qweight|q_weight|weight_blocks|absmax)"
)
_DEFAULT_BLOCK = 128


def dequantised(
    weights: dict[str, Weight], config: CheckpointConfig, name: str, usual_block: int | None = None
) -> dict[str, Weight]:
    """Returns the weights with each FP8 or EXL3 matrix decoded, and the tensors that encode it removed.

    Other quantisations are refused. `usual_block` is the side of the square that one scale covers, for a
    config that does not state it.
    """
    weights = with_exl3_decoded(weights, config, name)
    scaled = {key: key + end for key in weights for end in _SCALES if key + end in weights}
    others = [
        *filter(_OTHER_FORMATS.fullmatch, weights),
        *(key for key in scaled if weights[key].type not in FP8_TYPES),
    ]
    if others:
        raise Eagle3Error(
            f"{name} is quantised as NVFP4, GPTQ, AWQ, EXL2 or the like ({others[0]}), and only FP8 and EXL3 "
            "can be undone. Use its BF16 or FP8 release."
        )
    plain = {
        key: each
        for key, each in weights.items()
        if key not in scaled.values() and not _ACTIVATION_SCALES.fullmatch(key)
    }
    if scaled and (
        bare := [key for key, each in plain.items() if each.type in FP8_TYPES and key not in scaled]
    ):
        raise Eagle3Error(f"{bare[0]} in {name} is FP8 but has no scale. Use the complete checkpoint.")
    stated = config.section("quantization_config").get("weight_block_size", [usual_block] * 2)
    for key, scale_key in scaled.items():
        weight, scale = weights[key], weights[scale_key]
        if (block := _block(weight, scale, stated)) is None:
            raise Eagle3Error(
                f"{scale_key} in {name} is {scale.type} of shape {list(scale.shape)}, which does not fit its "
                f"weight of shape {list(weight.shape)}. Use the complete checkpoint with its own config.json."
            )
        plain[key] = Weight(weight.shape, weight.type, partial(_read_scaled, weight, scale, block))
    return plain


def _block(weight: Weight, scale: Weight, stated: Any) -> tuple[int, int] | None:
    """Returns how many rows and columns one scale covers, or None if the scales do not fit the weight.

    A scale can cover the whole tensor, a row, a group within a row, or a square.
    """
    if len(weight.shape) != 2 or len(scale.shape) > 2 or 0 in weight.shape:
        return None
    if scale.type not in (*FLOAT_TYPES, *EXPONENT_TYPES):
        return None
    if len(scale.shape) == 1 and scale.shape[0] not in (1, weight.shape[0]):
        return None  # This is one scale for each part of a fused matrix, and the parts differ in size.
    counts = (*scale.shape, 1, 1)[:2]
    is_stated = (
        isinstance(stated, list) and len(stated) == 2 and all(type(n) is int and n > 0 for n in stated)
    )
    sizes = []
    for length, count, usual in zip(
        weight.shape, counts, stated if is_stated else [_DEFAULT_BLOCK] * 2, strict=True
    ):
        if math.ceil(length / usual) == count:
            sizes.append(usual)
        elif count and length % count == 0:
            sizes.append(length // count)
        else:
            return None
    return sizes[0], sizes[1]


def _read_scaled(
    weight: Weight, scale: Weight, block: tuple[int, int], start: int, stop: int
) -> NDArray[Any]:
    first, last = start // block[0], (stop - 1) // block[0]
    scales = scale.read_rows(first, last + 1).reshape(last + 1 - first, -1)
    if scale.type in EXPONENT_TYPES:
        scales = np.where(scales == 255, np.nan, 2.0 ** (scales - 127.0)).astype(np.float32)
    rows, columns = np.arange(start, stop) // block[0] - first, np.arange(weight.shape[1]) // block[1]
    with np.errstate(all="ignore"):  # The writer reports values that are not finite.
        scaled: NDArray[Any] = weight.read_rows(start, stop) * scales[rows][:, columns]
    return scaled
