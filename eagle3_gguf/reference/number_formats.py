"""This module decodes DeepSeek's stored weights to float32, from their bits, and rounds to FP8."""

import torch
from torch import Tensor


def _minifloats(codes: Tensor, exponent_bits: int, mantissa_bits: int) -> Tensor:
    """Decodes a sign, an exponent and a mantissa as in IEEE 754, but with no code set aside for infinity."""
    negative = codes >> (exponent_bits + mantissa_bits)
    exponent = (codes >> mantissa_bits) % 2**exponent_bits
    significand = (exponent > 0) + codes % 2**mantissa_bits / 2**mantissa_bits
    bias = 2 ** (exponent_bits - 1) - 1
    return torch.ldexp((1 - 2 * negative) * significand, exponent.clamp(min=1) - bias)


def _bytes(stored: Tensor) -> Tensor:
    return stored.view(torch.uint8).int()


def _scaled(values: Tensor, scales: Tensor, rows: int, columns: int) -> Tensor:
    """Applies E8M0 scales. Each covers rows x columns values, or fewer at the matrix's far edges."""
    powers = (_bytes(scales) - 127).repeat_interleave(rows, dim=0).repeat_interleave(columns, dim=1)
    return torch.ldexp(values, powers[: values.shape[0], : values.shape[1]])


def decode_fp8(weight: Tensor, scales: Tensor, block: int) -> Tensor:
    """Decodes E4M3 values that have a scale for each square of block x block."""
    return _scaled(_minifloats(_bytes(weight), 4, 3), scales, block, block)


def decode_mxfp4(weight: Tensor, scales: Tensor) -> Tensor:
    """Decodes E2M1 values, two to a byte with the low nibble first, with a scale for each 32 of a row."""
    pairs = _bytes(weight)
    codes = torch.stack([pairs % 16, pairs // 16], dim=-1).flatten(1)
    return _scaled(_minifloats(codes, 2, 1), scales, 1, 32)


def rounded_to_fp8(rows: Tensor) -> Tensor:
    """Rounds to E4M3 and back. Each row's scale is the least power of two that brings it into range."""
    # DeepSeek's kernel puts this floor under the largest magnitude.
    largest = rows.abs().amax(dim=-1, keepdim=True).clamp(min=1e-4).double()
    scales = (largest / torch.finfo(torch.float8_e4m3fn).max).log2().ceil().exp2().float()
    return (rows / scales).to(torch.float8_e4m3fn).float() * scales
