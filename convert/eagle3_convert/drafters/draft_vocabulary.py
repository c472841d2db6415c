"""Reads and checks the map from a drafter's reduced head to the target's token ids."""

import numpy as np
from numpy.typing import NDArray

from eagle3_convert.drafters.tensors import CHECKPOINT_HEAD
from eagle3_convert.errors import Eagle3Error
from eagle3_convert.readers.weights import Weight

# d2t holds the offset from each row of the head to its token id, and t2d is a mask of those tokens.
VOCABULARY_MAPS = ("d2t", "t2d")

_REMEDY = "Use the complete checkpoint as its trainer exported it."


def read_draft_ids(weights: dict[str, Weight], vocabulary_size: int, name: str) -> NDArray[np.int64] | None:
    """Returns the target's token id for each row of the head, or None if the drafter has no d2t."""
    head, offsets, mask = weights.get(CHECKPOINT_HEAD), weights.get("d2t"), weights.get("t2d")
    rows = head.shape[0] if head and head.shape else None
    if offsets is None:
        if rows is not None and rows < vocabulary_size:
            raise Eagle3Error(
                f"{name} has a reduced {CHECKPOINT_HEAD} ({rows} of {vocabulary_size} tokens) but no d2t, so "
                f"its drafts would name the wrong tokens. {_REMEDY}"
            )
        ids = None
    elif rows is None:
        raise Eagle3Error(f"{name} has d2t but no {CHECKPOINT_HEAD} for it to map. {_REMEDY}")
    else:
        ids = _absolute_ids(offsets, rows, vocabulary_size, name)
    # With the whole vocabulary a mask says nothing, and some trainers leave it blank.
    if mask is not None and ids is not None and len(ids) < vocabulary_size:
        _check_mask(mask, ids, vocabulary_size, name)
    return ids


def _absolute_ids(offsets: Weight, rows: int, vocabulary_size: int, name: str) -> NDArray[np.int64]:
    if offsets.type not in ("I64", "I32"):
        raise Eagle3Error(f"d2t in {name} has type {offsets.type} instead of I64. {_REMEDY}")
    if offsets.shape != (rows,) or not 0 < rows <= vocabulary_size:
        raise Eagle3Error(
            f"d2t in {name} has shape {list(offsets.shape)}, but {CHECKPOINT_HEAD} has {rows} rows and the "
            f"target has {vocabulary_size} tokens. {_REMEDY}"
        )
    ids = offsets.read().astype(np.int64) + np.arange(rows, dtype=np.int64)
    check_draft_ids(ids, vocabulary_size, name)
    return ids


def check_draft_ids(ids: NDArray[np.int64], vocabulary_size: int, name: str) -> None:
    """Refuses token ids that repeat or lie outside the vocabulary."""
    if ids.min() < 0 or ids.max() >= vocabulary_size:
        raise Eagle3Error(
            f"d2t in {name} points outside the vocabulary of {vocabulary_size} tokens. {_REMEDY}"
        )
    if len(np.unique(ids)) != len(ids):
        raise Eagle3Error(f"d2t in {name} maps two rows of the head to the same token. {_REMEDY}")


def _check_mask(mask: Weight, ids: NDArray[np.int64], vocabulary_size: int, name: str) -> None:
    if mask.shape != (vocabulary_size,) or mask.type not in ("BOOL", "U8", "I32", "I64"):
        raise Eagle3Error(
            f"t2d in {name} is {mask.type} of shape {list(mask.shape)}, but it must be a rank-1 mask over "
            f"{vocabulary_size} tokens. {_REMEDY}"
        )
    expected = np.zeros(vocabulary_size, dtype=bool)
    expected[ids] = True
    if len(wrong := np.flatnonzero(mask.read() != expected)):
        raise Eagle3Error(
            f"t2d in {name} is not the mask of the tokens that d2t and {CHECKPOINT_HEAD} cover: they "
            f"disagree at token {wrong[0]}. {_REMEDY}"
        )
