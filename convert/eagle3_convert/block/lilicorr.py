"""Plans LiLiCorr's scorer, a small transformer over all the candidates of a block."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as TensorType
from numpy.typing import NDArray

from eagle3_convert.block.lattice import candidate_count
from eagle3_convert.readers.config import CheckpointConfig
from eagle3_convert.readers.manifest import TensorEntry, check_manifest
from eagle3_convert.readers.weights import Weight
from eagle3_convert.writers import metadata
from eagle3_convert.writers.writer import Conversion

SCORER = "lilicorr."
_FEATURES = 5  # the numbers that describe a candidate's probability and rank
_RELATIVE_BIAS, _SAME_ROW_BIAS = f"{SCORER}relative_slot_bias", f"{SCORER}same_slot_bias"
_ATTENTION_BIAS = f"{SCORER}attention_bias.bias"


@dataclass(frozen=True)
class _Sizes:
    """The sizes of a scorer, under the names of their GGUF keys."""

    hidden_size: int
    candidate_topk: int
    num_heads: int
    num_layers: int
    factor_dim: int
    mlp_hidden_size: int

    @classmethod
    def read(cls, config: CheckpointConfig, weights: dict[str, Weight]) -> "_Sizes":
        width, heads, layers, factors = (
            config.count(f"lilicorr_{key}")
            for key in ("hidden_size", "num_heads", "num_layers", "factor_dim")
        )
        if width % heads:
            raise config.invalid("lilicorr_num_heads", f"a divisor of lilicorr_hidden_size ({width})")
        # llama.cpp keeps the tensors of the scorer's layers among those of the drafter's.
        if layers > config.count("num_hidden_layers"):
            raise config.invalid("lilicorr_num_layers", "at most num_hidden_layers")
        # A config gives this width only as a ratio. If the matrix is missing, the manifest says so.
        up = weights.get(f"{SCORER}layers.0.mlp.up_proj.weight")
        mlp_width = max(up.shape[0], 1) if up and up.shape else 1
        return cls(
            width, candidate_count(config, "lilicorr_candidate_topk"), heads, layers, factors, mlp_width
        )


def with_scorer(conversion: Conversion, config: CheckpointConfig) -> Conversion:
    """Checks the scorer's tensors, and returns the plan of the rest of the drafter with them added."""
    weights = {key: weight for key, weight in conversion.weights.items() if key.startswith(SCORER)}
    sizes, block_size = _Sizes.read(config, weights), config.count("block_size")
    entries = _entries(sizes, config.count("hidden_size"), config.count("num_hidden_layers"))
    for kind, rows in (("slot", block_size - 1), ("rank", sizes.candidate_topk)):
        key, shape = f"{SCORER}{kind}_embedding", (rows, sizes.hidden_size)
        entries.append(TensorEntry(key, f"{key}.weight", shape))
        # The checkpoint gives these two tables further axes, of length 1.
        if key in weights and math.prod(weights[key].shape) == math.prod(shape):
            weights[key] = Weight(shape, weights[key].type, partial(_read_as, weights[key], shape))
    biases = [
        TensorEntry(_RELATIVE_BIAS, "", (sizes.num_heads, 2 * block_size - 1)),
        TensorEntry(_SAME_ROW_BIAS, "", (sizes.num_heads,)),
    ]
    check_manifest(entries + biases, weights, conversion.name)

    rows_of_candidates = np.arange(block_size - 1).repeat(sizes.candidate_topk)
    bias_shape = (sizes.num_heads, len(rows_of_candidates), len(rows_of_candidates))
    weights[_ATTENTION_BIAS] = Weight(bias_shape, "F32", partial(_read_bias, weights, rows_of_candidates))
    entries.append(TensorEntry(_ATTENTION_BIAS, _ATTENTION_BIAS, bias_shape))
    own = {key: metadata.count(size) for key, size in vars(sizes).items()}
    own |= {key: metadata.number(config.number(f"lilicorr_{key}")) for key in ("vector_eps", "logit_scale")}
    return replace(
        conversion,
        settings=conversion.settings | dict.fromkeys(["selector_rank", "selector_top_k"], metadata.count(0)),
        # Like the tokenizer's keys, these have no architecture's prefix.
        tokenizer=conversion.tokenizer | {SCORER + key: value for key, value in own.items()},
        entries=[*conversion.entries, *(replace(entry, type=TensorType.F32) for entry in entries)],
        weights=conversion.weights | weights,
    )


def _entries(sizes: _Sizes, width: int, first_block: int) -> list[TensorEntry]:
    """Lists the scorer's norms and projections. Its layers are numbered on from the drafter's."""
    hidden, mlp, last = sizes.hidden_size, sizes.mlp_hidden_size, f"blk.{first_block + sizes.num_layers}."
    inputs = ["pass_hidden_proj", "context_proj", *(["token_proj"] if hidden != width else [])]
    # Each row is the start of a name in the checkpoint, that of its name in the GGUF, and a weight's shape.
    norms = [(f"{key}_norm.", f"{SCORER}{key}_norm.", (hidden,)) for key in ("output", "anchor")]
    with_bias: list[tuple[str, str, tuple[int, ...]]] = [
        *((f"{key}.", f"{SCORER}{key}.", (hidden, width)) for key in inputs),
        ("feature_norm.", f"{last}ffn_norm.", (_FEATURES,)),
        ("feature_mlp.up_proj.", f"{last}ffn_up.", (hidden, _FEATURES)),
        ("feature_mlp.down_proj.", f"{last}ffn_down.", (hidden, hidden)),
        ("factor_input_proj.", f"{SCORER}factor_input_proj.", (hidden, 3 * hidden)),
        *(
            (f"{x}_head.", f"{SCORER}{x}_head.", (sizes.factor_dim, hidden))
            for x in ("in", "out", "anchor_out")
        ),
    ]
    for index in range(sizes.num_layers):
        layer, block = f"layers.{index}.", f"blk.{first_block + index}."
        norms += [(f"{layer}attn_norm.", f"{block}attn_norm.", (hidden,))]
        norms += [(f"{layer}mlp_norm.", f"{block}ffn_norm.", (hidden,))]
        with_bias += [
            (f"{layer}attn.in_proj_", f"{SCORER}{layer}attn.in_proj.", (3 * hidden, hidden)),
            (f"{layer}attn.out_proj.", f"{block}attn_output.", (hidden, hidden)),
            (f"{layer}mlp.up_proj.", f"{block}ffn_up.", (mlp, hidden)),
            (f"{layer}mlp.down_proj.", f"{block}ffn_down.", (hidden, mlp)),
        ]
    return [
        *(
            TensorEntry(f"{SCORER}{own}weight", f"{name}weight", shape)
            for own, name, shape in norms + with_bias
        ),
        *(TensorEntry(f"{SCORER}{own}bias", f"{name}bias", shape[:1]) for own, name, shape in with_bias),
    ]


def _read_as(weight: Weight, shape: tuple[int, ...], start: int, stop: int) -> NDArray[Any]:
    return weight.read().reshape(shape)[start:stop]


def _read_bias(weights: dict[str, Weight], rows: NDArray[Any], start: int, stop: int) -> NDArray[Any]:
    """Returns some heads' biases between all pairs of candidates. `rows` gives each candidate's row."""
    relative, same = (weights[key].read_rows(start, stop) for key in (_RELATIVE_BIAS, _SAME_ROW_BIAS))
    distances = rows[:, None] - rows
    by_distance = relative[:, distances + relative.shape[1] // 2]
    return np.where(distances == 0, by_distance + same[:, None, None], by_distance)
