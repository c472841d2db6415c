"""Brings each trainer's tensors to one set of names, and reshapes a projection for llama.cpp."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.readers.weights import FLOAT_TYPES, Weight

CHECKPOINT_EMBEDDING = "embed_tokens.weight"
CHECKPOINT_HEAD = "lm_head.weight"
_VLLM_NAMES = {"draft_id_to_target_id": "d2t", "target_id_to_draft_id": "t2d"}


def with_common_names(weights: dict[str, Weight], name: str) -> dict[str, Weight]:
    """Returns the weights under the names that the converters expect, without biases that are all zeros."""
    renamed: dict[str, Weight] = {}
    for key, weight in weights.items():
        common = _VLLM_NAMES.get(short := key.removeprefix("model."), short)
        if renamed.setdefault(common, weight) is not weight:
            raise Eagle3Error(f"{name} has {common} under two names. Use the checkpoint as it was exported.")
    return {
        key: weight for key, weight in renamed.items() if not (key.endswith(".bias") and _is_zero(weight))
    }


def require_fc(weights: dict[str, Weight], layer_prefix: str, name: str) -> None:
    """Refuses a drafter that has its layer but no `fc`, which is another design and not a damaged file."""
    if "fc.weight" not in weights and any(key.startswith(layer_prefix) for key in weights):
        raise Eagle3Error(
            f"{name} has no fc.weight to fuse the target's hidden states, a variant that is not supported. "
            "Use a drafter that was trained with fc, on the hidden states of several of the target's layers."
        )


def _is_zero(weight: Weight) -> bool:
    return len(weight.shape) == 1 and weight.type in FLOAT_TYPES and not weight.read().any()


def folded(fc: Weight, gains: NDArray[np.float32] | None, columns: int) -> Weight:
    """Returns the matrix `fc` with a norm's gains multiplied into its columns, zero-padded to `columns`."""

    def read_rows(start: int, stop: int) -> NDArray[Any]:
        with np.errstate(all="ignore"):  # The writer reports values that are not finite.
            rows = fc.read_rows(start, stop) * (1 if gains is None else gains)
        return np.pad(rows, ((0, 0), (0, columns - fc.shape[1])))

    return Weight((fc.shape[0], columns), fc.type, read_rows)
