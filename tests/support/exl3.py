"""Makes checkpoints in EXL3, and decodes them bit by bit in float64, with none of the converter's code.

Any string of bits is a valid trellis, so the layers here are random and nothing is quantised.
"""

import copy
import re
import struct
from functools import cache
from itertools import cycle
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.linalg import block_diag, hadamard  # type: ignore[import-untyped]

from tests.support.tiny_blocks import BlockCheckpoint
from tests.support.tiny_models import Checkpoint

MARKERS = {"mcg": 0xCBAC1FED, "mul1": 0x83DCD12D}
VARIANTS: list[tuple[str, float]] = [
    *((codebook, rate) for rate in range(1, 9) for codebook in ("3inst", "mcg", "mul1")),
    *(("mul1", rate) for rate in (1.5, 2.5, 3.5)),
]

Layer = dict[str, NDArray[Any]]  # the tensors of one layer, by the last part of their names

# exllamav3 leaves these matrices as they are.
_KEPT = re.compile(r"embed|markov_head|confidence_head|ffn\.gate\.")


def _entry(codebook: str, state: int) -> float:
    if codebook == "mul1":
        total = sum((MARKERS["mul1"] * state % 2**32).to_bytes(4, "big"))
        return (1024 + total) * 887 / 131072 - 1329 / 128
    mixed = (MARKERS["mcg"] * state if codebook == "mcg" else 89226354 * state + 64248484) % 2**32
    return float(sum(struct.unpack("<ee", struct.pack("<I", (mixed & 0x8FFF8FFF) ^ 0x3B603B60))))


@cache
def _codebook(codebook: str) -> NDArray[np.float16]:
    return np.array([_entry(codebook, state) for state in range(65536)]).astype(np.float16)


def rotated(trellis: NDArray[Any], codebook: str) -> NDArray[np.float16]:
    """Returns the codebook values of all tiles, as [inputs, outputs]."""
    rate, tile_bytes = trellis.shape[2] / 16, trellis.view(np.uint8)
    t = np.arange(int(256 * rate))
    ring = tile_bytes[..., 4 * (t // 32) + 3 - t % 32 // 8] >> (7 - t % 8).astype(np.uint8) & 1
    ends = np.floor(np.arange(1, 257) * rate).astype(int)
    states = ring[..., (ends[:, None] + np.arange(-16, 0)) % len(t)] @ 2 ** np.arange(15, -1, -1)
    values = np.empty((16 * trellis.shape[0], 16 * trellis.shape[1]), np.float16)
    for place in range(256):
        p = [place >> bit & 1 for bit in range(8)]
        row, column = p[0] + 2 * p[3] + 4 * p[4] + 8 * p[1], p[5] + 2 * p[6] + 4 * p[7] + 8 * p[2]
        values[row::16, column::16] = _codebook(codebook)[states[..., place]]
    return values


def _scales(layer: Layer, side: str) -> NDArray[Any]:
    if f"{side}h" in layer:
        return layer[f"{side}h"].astype(np.float64)
    return np.array([-1 if int(word) >> bit & 1 else 1 for word in layer[side] for bit in range(16)])


def decoded(layer: Layer) -> NDArray[Any]:
    """Returns a layer's matrix as [outputs, inputs], with its padding."""
    values = rotated(layer["trellis"], next((name for name in MARKERS if name in layer), "3inst"))
    left, right = (block_diag(*[hadamard(128) / 128**0.5] * (size // 128)) for size in values.shape)
    return np.asarray(_scales(layer, "su")[:, None] * (left @ values @ right) * _scales(layer, "sv")).T


def marker(codebook: str) -> Layer:
    return {codebook: np.array(MARKERS[codebook], np.uint32).view(np.int32)} if codebook in MARKERS else {}


def random_layer(
    random: np.random.Generator, shape: tuple[int, ...], codebook: str, rate: float, spread: float = 1.0
) -> Layer:
    """Returns a layer for a matrix of this shape, whose values have a deviation near `spread`."""
    outputs, inputs = (-(-size // 128) * 128 for size in shape)
    suh, svh = (random.choice([-1, 1], size) * random.uniform(0.6, 1.2, size) for size in (inputs, outputs))
    return {
        "trellis": random.integers(-(2**15), 2**15, (inputs // 16, outputs // 16, int(16 * rate)), np.int16),
        "suh": (suh * spread).astype(np.float16),
        "svh": svh.astype(np.float16),
        **marker(codebook),
    }


def _shape_and_spread(tensors: dict[str, torch.Tensor], name: str) -> tuple[tuple[int, int], float]:
    rows, columns = tensors[name].shape
    if tensors[name].dtype == torch.int8:  # MXFP4 has two values in a byte.
        return (rows, 2 * columns), 0.7 / (2 * columns) ** 0.5
    is_scaled = tensors[name].dtype == torch.float8_e4m3fn
    return (rows, columns), 1.3 / columns**0.5 if is_scaled else float(tensors[name].float().std())


def in_exl3(
    checkpoint: Checkpoint | BlockCheckpoint, seed: int = 0
) -> tuple[BlockCheckpoint, BlockCheckpoint]:
    """Returns a drafter of the same shapes in exllamav3's layout, and its twin with the decoded weights.

    The layers take every codebook and rate in turn.
    """
    random = np.random.default_rng(seed)
    variants = cycle(VARIANTS[index] for index in random.permutation(len(VARIANTS)))
    tensors = {name: torch.as_tensor(each) for name, each in checkpoint.tensors.items()}
    tensors = {name: each.half() if each.dtype == torch.bfloat16 else each for name, each in tensors.items()}
    stored, plain = dict(tensors), dict(tensors)
    for name, tensor in tensors.items():
        if not name.endswith(".weight") or tensor.dim() != 2 or _KEPT.search(name):
            continue
        prefix, ((rows, columns), spread) = name.removesuffix(".weight"), _shape_and_spread(tensors, name)
        prefixes = [prefix]
        if prefix.endswith("wo_a"):
            groups = checkpoint.config.get("text_config", checkpoint.config)["o_groups"]
            prefixes, rows = [f"{prefix}.slice.{group}" for group in range(groups)], rows // groups
        layers = {each: random_layer(random, (rows, columns), *next(variants), spread) for each in prefixes}
        del stored[name]
        for held in (stored, plain):
            held.pop(f"{prefix}.scale", None)
        for each, layer in layers.items():
            stored |= {f"{each}.{part}": torch.from_numpy(values) for part, values in layer.items()}
        matrices = [decoded(layer)[:rows, :columns] for layer in layers.values()]
        plain[name] = torch.from_numpy(np.vstack(matrices)).float()
        if (bias := tensors.get(f"{prefix}.bias")) is not None:
            stored[f"{prefix}.bias"] = torch.nn.functional.pad(bias, (0, -rows % 128))
    stated = {"quantization_config": {"quant_method": "exl3", "version": "1.6.5", "bits": 4.0}}
    sharded = getattr(checkpoint, "sharded", False)
    return (
        BlockCheckpoint(copy.deepcopy(checkpoint.config) | stated, stored, checkpoint.other_files, sharded),
        BlockCheckpoint(checkpoint.config, plain, checkpoint.other_files, sharded),
    )
