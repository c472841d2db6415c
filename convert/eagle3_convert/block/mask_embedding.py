"""Gives a drafter its own embedding, where its checkpoint has a trained vector for the mask token.

MiMo's DFlash drafters keep that vector in a separate file, because the target's row was never trained.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from eagle3_convert.block.facts import MASK_KEY
from eagle3_convert.drafters.tensors import CHECKPOINT_EMBEDDING
from eagle3_convert.errors import Eagle3Error
from eagle3_convert.readers.gguf_rows import EMBEDDING, GgufRows
from eagle3_convert.readers.manifest import TensorEntry, check_manifest
from eagle3_convert.readers.sources import Checkpoint, Gguf, Source
from eagle3_convert.readers.stored import StoredTensor
from eagle3_convert.readers.torch_file import read_torch_entries
from eagle3_convert.readers.weights import FLOAT_TYPES, Weight, as_weight, open_weights
from eagle3_convert.writers.writer import Conversion

MASK_FILE = "mask_embedding.pt"
_TARGET_EMBEDDING = f"model.{CHECKPOINT_EMBEDDING}"


def with_mask_embedding(conversion: Conversion, checkpoint: Checkpoint, target: Source) -> Conversion:
    """Returns the plan with a patched copy of the embedding. The drafter still borrows the target's head."""
    mask = conversion.tokenizer[MASK_KEY].value
    shape = (conversion.settings["vocab_size"].value, conversion.settings["embedding_length"].value)
    stored = read_torch_entries(checkpoint.fetch(MASK_FILE))
    vector = stored.get("embedding")
    is_vector = isinstance(vector, StoredTensor) and vector.shape == shape[1:] and vector.type in FLOAT_TYPES
    if not is_vector or stored.get("mask_token_id") != mask:
        raise Eagle3Error(
            f"The {MASK_FILE} of {checkpoint.argument} must hold an embedding of {shape[1]} floats, and the "
            f"mask_token_id {mask} of its config.json. Use the files of one checkpoint."
        )
    table = conversion.weights.get(CHECKPOINT_EMBEDDING) or _embedding_of(target)
    entry = TensorEntry(CHECKPOINT_EMBEDDING, EMBEDDING, shape)
    check_manifest([entry], {CHECKPOINT_EMBEDDING: table}, target.argument)
    patched = Weight(shape, "F32", partial(_read_patched, table, mask, as_weight(stored["embedding"]).read()))
    return replace(
        conversion,
        entries=[*(each for each in conversion.entries if each.name != EMBEDDING), entry],
        weights=conversion.weights | {CHECKPOINT_EMBEDDING: patched},
    )


def _embedding_of(target: Source) -> Weight:
    if isinstance(target, Gguf):
        rows = GgufRows(target.fetch())
        return Weight(rows.tensor(EMBEDDING).shape, "F32", lambda *ends: rows.read(EMBEDDING, slice(*ends)))
    if found := open_weights(target, _TARGET_EMBEDDING).get(_TARGET_EMBEDDING):
        return found
    raise Eagle3Error(
        f"{target.argument} has no {_TARGET_EMBEDDING} for the drafter to copy. Give its GGUF as --target."
    )


def _read_patched(table: Weight, mask: int, vector: NDArray[Any], start: int, stop: int) -> NDArray[Any]:
    return np.where(np.arange(start, stop)[:, None] == mask, vector, table.read_rows(start, stop))
