"""Reads what our graph must know about a drafter's layers, and checks its tensors. It loads no llama.cpp."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from gguf import GGMLQuantizationType as TensorType

from eagle3_convert.drafters.layer_options import ACTIVATIONS, USUAL_ACTIVATION
from eagle3_convert.eagle3.tensors import MAX_DRAFTER_LAYERS
from eagle3_convert.readers.gguf_header import BLOCK_SIZES, GgufHeader
from eagle3_convert.readers.gguf_rows import EMBEDDING, HEAD
from eagle3_convert.targets.facts import header_tokens
from eagle3_convert.transformer.rope import DEFAULT_BASE

Shapes = dict[str, tuple[int, ...]]

ROPE_DIVISORS = "rope_freqs.weight"
_ROPE_NUMBERS = ("rope.freq_base", "rope.scaling.factor", "rope.scaling.attn_factor")
_ROPE_KEYS = (*_ROPE_NUMBERS, "rope.dimension_count", "rope.dimension_sections", "rope.scaling.type")
_ACTIVATION_TYPES = (TensorType.Q8_1, TensorType.Q8_K)  # ggml cannot multiply weights of these.


class UnsupportedFileError(Exception):
    """Our graph cannot run a file. The message is a clause that says why."""


@dataclass(frozen=True)
class LayerSettings:
    """The sizes and the arithmetic of a drafter's layers. Their tensors tell the rest."""

    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_size: int
    norm_epsilon: float
    activation: str
    windows: tuple[int, ...]  # each layer's sliding window, or 0
    rotated: int  # the number of a head's channels that RoPE rotates
    rotates_halves: bool  # whether RoPE pairs channel i with i + rotated / 2, and not with its neighbour
    rope_base: float
    rope_factor: float
    rope_magnitude: float

    @classmethod
    def read(cls, header: GgufHeader, *, sliding_window: int, rotates_halves: bool) -> "LayerSettings":
        """Reads a header that has passed the checks of its kind, or raises `UnsupportedFileError`."""
        prefix, count = f"{header.architecture}.", header.count
        keys = [key.removeprefix(prefix) for key in header.metadata if key.startswith(f"{prefix}rope.")]
        if unknown := [key for key in keys if key not in _ROPE_KEYS]:
            raise UnsupportedFileError(f"it sets {prefix}{unknown[0]}")
        if (scaling := header.text(f"{prefix}rope.scaling.type") or "linear") not in ("none", "linear"):
            raise UnsupportedFileError(f"its RoPE scaling is {scaling}")
        numbers = [
            header.get(prefix + key, DEFAULT_BASE if key == "rope.freq_base" else 1.0)
            for key in _ROPE_NUMBERS
        ]
        if not all(isinstance(each, float) and 0 < each < math.inf for each in numbers):
            raise UnsupportedFileError("its RoPE settings are not positive numbers")
        activation = header.text(f"{prefix}hidden_activation") or USUAL_ACTIVATION
        if activation not in ACTIVATIONS.values():
            raise UnsupportedFileError(f"its activation is {activation[:40]!r}")
        if (layers := count("block_count")) > MAX_DRAFTER_LAYERS:
            raise UnsupportedFileError(f"it has over {MAX_DRAFTER_LAYERS} layers")
        sliding = header.get(f"{prefix}attention.sliding_window_pattern", [True] * layers)
        if not isinstance(sliding, list) or len(sliding) != layers:
            raise UnsupportedFileError("its sliding_window_pattern does not have an entry for each layer")
        if (epsilon := header.get(f"{prefix}attention.layer_norm_rms_epsilon")) is None:
            raise UnsupportedFileError("its norms have no epsilon")
        width, heads = count("embedding_length"), count("attention.head_count")
        head_size = count("attention.key_length", width // heads)
        base, factor, magnitude = numbers
        return cls(
            width, count("feed_forward_length"), heads, count("attention.head_count_kv", heads), head_size,
            epsilon, activation, tuple(sliding_window if each else 0 for each in sliding),
            count("rope.dimension_count", head_size), rotates_halves, base,
            factor if scaling == "linear" else 1.0, magnitude,
        )  # fmt: skip

    def layer_shapes(self, index: int, input_width: int, *, has_head_norms: bool) -> tuple[Shapes, Shapes]:
        """Returns the tensors that a layer must have, and those that it may have."""
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        matrices = {
            "attn_q": (queries, input_width),
            "attn_k": (keys, input_width),
            "attn_v": (keys, input_width),
            "attn_output": (self.width, queries),
            "ffn_gate": (self.mlp_width, self.width),
            "ffn_up": (self.mlp_width, self.width),
            "ffn_down": (self.width, self.mlp_width),
        }
        norms = dict.fromkeys(("attn_norm", "ffn_norm"), (self.width,))
        required: Shapes = {f"blk.{index}.{name}.weight": shape for name, shape in (matrices | norms).items()}
        optional: Shapes = {f"blk.{index}.{name}.bias": shape[:1] for name, shape in matrices.items()}
        required |= {f"blk.{index}.attn_{x}_norm.weight": (self.head_size,) for x in "qk" if has_head_norms}
        return required, optional | {f"blk.{index}.attn_sinks.weight": (self.heads,)}

    def check_tensors(self, header: GgufHeader, required: Shapes, optional: Shapes) -> None:
        """Raises `UnsupportedFileError` unless the file has just these tensors, and an embedding and a head.

        The last two may be absent, if the drafter borrows them.
        """
        tensors, rows = header.tensors, head_rows(header)
        required = required | {"output_norm.weight": (self.width,)}
        optional = optional | {HEAD: (rows, self.width), "d2t": (rows,)}
        # These two may be longer than what is read of them.
        if embedding := tensors.get(EMBEDDING):
            optional[EMBEDDING] = (*embedding.shape[:1], self.width)
        if divisors := tensors.get(ROPE_DIVISORS):
            optional[ROPE_DIVISORS] = (max(math.prod(divisors.shape), self.rotated // 2),)
        if problem := next(_problems(header, required, required | optional), None):
            raise UnsupportedFileError(problem)


def head_rows(header: GgufHeader) -> int:
    """Returns the number of tokens that a drafter's head covers."""
    return math.prod(header.tensors["d2t"].shape) if "d2t" in header.tensors else len(header_tokens(header))


def _problems(header: GgufHeader, required: Shapes, allowed: Mapping[str, tuple[int, ...]]) -> Iterator[str]:
    if header.get("split.count", 1) not in (0, 1):
        yield "it is split into several files"
    yield from (f"it has no {name}" for name in required if name not in header.tensors)
    for name, tensor in header.tensors.items():
        if name not in allowed:
            yield f"it has an unknown tensor, {name[:80]}"
        # llama.cpp's quantiser writes a matrix of one row as a vector.
        elif allowed[name] not in (tensor.shape, (1, *tensor.shape)) or 0 in tensor.shape:
            yield f"its {name} has the shape {list(tensor.shape)} instead of {list(allowed[name])}"
        elif tensor.type in _ACTIVATION_TYPES or tensor.type not in BLOCK_SIZES:
            yield f"its {name} has the wrong type"
        elif tensor.shape[-1] % BLOCK_SIZES[tensor.type][0]:
            yield f"the rows of its {name} are not whole blocks"
