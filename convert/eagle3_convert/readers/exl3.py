"""Presents the tensors of each EXL3 layer as one matrix, which is decoded as it is read.

EXL3 pads both sides of a matrix to a multiple of 128 and does not record the true sizes. So the matrices here
are marked as padded, and are cropped to the shape that the config implies when they are written.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import lru_cache, partial

import numpy as np

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.readers.config import CheckpointConfig
from eagle3_convert.readers.stored import StoredTensor
from eagle3_convert.readers.trellis import BLOCK, DEFAULT_CODEBOOK, MULTIPLIERS, TILE, Floats, decode_stripe
from eagle3_convert.readers.weights import EXL3, FLOAT_TYPES, Weight, joined_rows

_MARKERS = ("mcg", "mul1")  # A layer names its codebook by holding a tensor of that name.
_PARTS = ("trellis", "suh", "svh", "su", "sv", *_MARKERS)
_TELLTALE_ENDINGS = (".trellis", ".suh", ".svh")
_WHOLE_RATES, _HALF_RATES = (1, 2, 3, 4, 5, 6, 7, 8), (1.5, 2.5, 3.5)
_USE_THE_ORIGINAL = "Use the release that it was quantised from."
_USUAL_TAPS = 3


@dataclass(frozen=True, eq=False)
class _Layer:
    """The checked tensors of one linear layer."""

    trellis: StoredTensor
    codebook: str
    input_scales: Weight
    output_scales: Weight

    def stripe(self, index: int) -> Floats:
        """Decodes the 128 rows that start at 128 x `index`."""
        start, stop = index * BLOCK, (index + 1) * BLOCK
        tiles = self.trellis.sliced(1, start // TILE, stop // TILE).read()
        scales = self.input_scales.read(), self.output_scales.read_rows(start, stop)
        return decode_stripe(tiles, self.codebook, *scales)


def refuse_exl3(tensors: Iterable[str], name: str) -> None:
    """Refuses EXL3 tensors in a model that is not a drafter, since only a drafter's are decoded."""
    if found := next((key for key in tensors if key.endswith(_TELLTALE_ENDINGS)), None):
        raise Eagle3Error(
            f"{name} has EXL3 weights ({found}), which are converted only for drafters. {_USE_THE_ORIGINAL}"
        )


def with_exl3_decoded(weights: dict[str, Weight], config: CheckpointConfig, name: str) -> dict[str, Weight]:
    """Returns the weights with the tensors of each EXL3 layer `P` replaced by `P.weight`."""
    layers: dict[str, dict[str, Weight]] = {
        key.rpartition(".")[0]: {} for key in weights if key.endswith(_TELLTALE_ENDINGS)
    }
    if not layers:
        return weights
    decoded = {}
    for key, weight in weights.items():
        prefix, _, part = key.rpartition(".")
        if prefix in layers:
            layers[prefix][part] = weight
        else:
            decoded[key] = weight
    # The writer asks for a few rows at a time, in order, so one stripe is kept for the whole checkpoint.
    read_stripe = lru_cache(maxsize=1)(_Layer.stripe)
    codebooks = set()
    for prefix, parts in layers.items():
        layer = _checked_layer(parts, f"The EXL3 layer {prefix} in {name}")
        codebooks.add(layer.codebook)
        size = sum(parts[part].bytes for part in _PARTS if part in parts)
        decoded[f"{prefix}.weight"] = _as_matrix(layer, read_stripe, size)
        if "bias" in parts:
            decoded[f"{prefix}.bias"] = replace(parts["bias"], padded_to=BLOCK)
    _check_stated_codebook(config.section("quantization_config"), codebooks)
    return decoded | _cropped_early(decoded, config)


def _as_matrix(layer: _Layer, read_stripe: Callable[[_Layer, int], Floats], size: int) -> Weight:
    def read_rows(index: int, start: int, stop: int) -> Floats:
        return read_stripe(layer, index)[start:stop]

    shape = (*layer.output_scales.shape, *layer.input_scales.shape)
    return Weight(shape, EXL3, partial(joined_rows, read_rows, BLOCK), padded_to=BLOCK, encoded_bytes=size)


def _damaged(where: str, problem: str) -> Eagle3Error:
    return Eagle3Error(f"{where} is damaged: {problem}. Download the checkpoint again.")


def _unsupported(where: str, feature: str) -> Eagle3Error:
    return Eagle3Error(f"{where} is a variant that is not supported: it has {feature}. {_USE_THE_ORIGINAL}")


def _describe(weight: Weight) -> str:
    return f"{weight.type} of shape {list(weight.shape)}"


def _checked_layer(parts: dict[str, Weight], where: str) -> _Layer:
    if "weight" in parts:
        raise _damaged(where, "it also has an ordinary weight")
    if unknown := sorted(parts.keys() - {*_PARTS, "bias"}):
        raise _unsupported(where, f"a tensor called {unknown[0]}")
    if (trellis := parts.get("trellis")) is None:
        raise _damaged(where, "its trellis is missing")
    if len(trellis.shape) == 2:
        raise _unsupported(where, "a two-dimensional trellis, as n-gram embeddings do")
    if (
        trellis.stored is None
        or trellis.type != "I16"
        or len(trellis.shape) != 3
        or any(tiles == 0 or tiles * TILE % BLOCK for tiles in trellis.shape[:2])
    ):
        raise _damaged(where, f"its trellis is {_describe(trellis)}, not I16 of shape [8m, 8n, 16 x bits]")
    codebook, rate = _codebook(parts, where), trellis.shape[2] / TILE
    if rate not in (*_WHOLE_RATES, *(_HALF_RATES if codebook == "mul1" else ())):
        raise _unsupported(where, f"{rate:g} bits for each weight, with the codebook {codebook}")
    inputs, outputs = (tiles * TILE for tiles in trellis.shape[:2])
    scales = _scales(parts, "su", inputs, where), _scales(parts, "sv", outputs, where)
    return _Layer(trellis.stored, codebook, *scales)


def _codebook(parts: dict[str, Weight], where: str) -> str:
    named = [marker for marker in _MARKERS if marker in parts]
    if not named:
        return DEFAULT_CODEBOOK
    if len(named) > 1:
        raise _damaged(where, f"it names two codebooks, {' and '.join(named)}")
    codebook, marker = named[0], parts[named[0]]
    if marker.type != "I32" or marker.shape not in ((), (1,)):
        raise _damaged(where, f"its {codebook} is {_describe(marker)}, not one I32")
    if (multiplier := int(marker.read_rows(0, 1)[0]) % (1 << 32)) != MULTIPLIERS[codebook]:
        raise _unsupported(where, f"the codebook {codebook} with another multiplier, {multiplier:#x}")
    return codebook


def _scales(parts: dict[str, Weight], side: str, count: int, where: str) -> Weight:
    """Returns the scales of the inputs (`su`) or the outputs (`sv`). Old files have only packed signs."""
    if scales := parts.get(f"{side}h"):
        if scales.type not in FLOAT_TYPES or scales.shape != (count,):
            raise _damaged(where, f"its {side}h is {_describe(scales)}, not F16 of shape [{count}]")
        return scales
    if (signs := parts.get(side)) is None:
        raise _damaged(where, f"its {side}h is missing")
    if signs.type != "I16" or signs.shape != (count // 16,):
        raise _damaged(where, f"its {side} is {_describe(signs)}, not I16 of shape [{count // 16}]")
    return Weight((count,), "F32", partial(_read_signs, signs))


def _read_signs(signs: Weight, start: int, stop: int) -> Floats:
    is_negative = np.unpackbits(signs.read().astype("<i2").view(np.uint8), bitorder="little")[start:stop]
    return np.where(is_negative, -1, 1).astype(np.float32)


def _check_stated_codebook(settings: CheckpointConfig, found: set[str]) -> None:
    """Refuses layers that would be decoded with the default codebook only because their markers are lost."""
    stated = settings.get("codebook", DEFAULT_CODEBOOK)
    if stated not in list(MULTIPLIERS):
        raise settings.unsupported("codebook", f"The known ones are {', '.join(MULTIPLIERS)}.")
    if stated != DEFAULT_CODEBOOK and found == {DEFAULT_CODEBOOK}:
        raise Eagle3Error(
            f"{settings.describe('codebook')}, but no EXL3 layer has the tensor that marks that codebook. "
            "Use the checkpoint as exllamav3 wrote it."
        )


def _cropped_early(weights: dict[str, Weight], config: CheckpointConfig) -> dict[str, Weight]:
    """Returns `fc`, its bias and the head, cropped to the sizes that the config and `d2t` suggest.

    These cannot wait for the writer, because their shapes tell the planners how many hidden states the
    drafter reads and how many tokens it can draft.
    """
    keys = {key.removeprefix("model."): key for key in weights}
    found = {short: weights[key] for short, key in keys.items()}
    width, cropped = config.get("hidden_size"), {}

    def crop(short: str, *choices: list[object]) -> None:
        """Crops each axis to the first of its choices that the padding can hide."""
        if (weight := found.get(short)) and weight.padded_to and len(weight.shape) == len(choices):
            shape = (
                next((size for size in sizes if type(size) is int and weight.could_be(axis, size)), stored)
                for axis, (stored, sizes) in enumerate(zip(weight.shape, choices, strict=True))
            )
            cropped[keys[short]] = weight.cropped(tuple(shape))

    fc, tap_width = found.get("fc.weight"), config.get("target_hidden_size", width)
    if fc and fc.type == EXL3 and type(tap_width) is int and tap_width > 0:
        lists = (each for key, each in config.values.items() if key.endswith("layer_ids"))
        taps = next((len(each) for each in lists if isinstance(each, list)), _USUAL_TAPS)
        crop("fc.weight", [width], [taps * tap_width, fc.shape[1] // tap_width * tap_width])
        crop("fc.bias", [width])
    ids = found.get("d2t") or found.get("draft_id_to_target_id")
    head_rows = [*(ids.shape if ids else ()), config.get("draft_vocab_size"), config.get("vocab_size")]
    crop("lm_head.weight", head_rows, [width])
    return cropped
