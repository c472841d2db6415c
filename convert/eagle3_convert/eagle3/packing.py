"""Packs a trained drafter into a small file, which the target's own GGUF completes.

The trainer's embedding and head, here called the tables, are projections of the target's rows and make up
most of a drafter's size. A pack keeps the layer, the two projections, and a few of the target's weights by
which to recognise it.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_SIZES, quantize
from gguf import GGMLQuantizationType as TensorType
from numpy.typing import NDArray

from eagle3_convert.eagle3.wiring import EAGLE3_ARCHITECTURE
from eagle3_convert.errors import Eagle3Error
from eagle3_convert.readers.gguf_rows import EMBEDDING, HEAD, GgufRows
from eagle3_convert.targets.facts import TargetFacts, header_tokens
from eagle3_convert.writers import metadata
from eagle3_convert.writers.copying import EncodedTensor, write_encoded

PACK_ARCHITECTURE = "eagle3-pack"  # llama.cpp cannot mistake this for a complete drafter.
PACK_VERSION = 1
_VERSION_KEY = "pack.version"
_PROJECTION, _OFFSET, _SAMPLE = "pack.projection.", "pack.offset.", "pack.sample."
# Each draft reads all of the head, and the embedding is most of the drafter's memory.
_TABLE_TYPES = {EMBEDDING: TensorType.Q4_0, HEAD: TensorType.Q4_0}
_SAMPLED = ("attn_norm", "ffn_norm", "attn_q", "attn_v", "attn_output", "ffn_up", "ffn_down")
_SAMPLE_ROWS = slice(0, 4)
_ROWS_AT_ONCE = 2048
# This is the largest relative error of a rebuilt table. Rounding a table to 4 bits accounts for 0.09.
_MAX_RESIDUAL = 0.15

Floats = NDArray[np.float32]


def _unquantised(values: NDArray[np.floating]) -> EncodedTensor:
    return EncodedTensor(
        values.shape, TensorType.F16 if values.dtype == np.float16 else TensorType.F32, [values]
    )


def _sources(drafter: GgufRows, target: GgufRows) -> dict[str, tuple[str, NDArray[np.int64]]]:
    """Returns, for each table, the target's tensor and the rows of it that the table is projected from."""
    every_token = np.arange(drafter.header.get("eagle3.vocab_size"))
    return {
        EMBEDDING: (EMBEDDING, every_token),
        HEAD: (target.head, drafter.drafted_tokens(len(every_token))),
    }


def pack(drafter_file: Path, target_file: Path, output: Path) -> None:
    """Writes the pack of a drafter's GGUF. Its tables must be projections of the target's rows."""
    drafter, target = GgufRows(drafter_file), GgufRows(target_file)
    tensors = {
        name: EncodedTensor.copied(drafter, name)
        for name in drafter.header.tensors
        if name not in _TABLE_TYPES
    }
    for table, (name, rows) in _sources(drafter, target).items():
        projection, offset = _recover_projection(target.read(name, rows), drafter.read(table), drafter_file)
        tensors |= {_PROJECTION + table: _unquantised(projection), _OFFSET + table: _unquantised(offset)}
    layers = TargetFacts.from_header(target.header).layers
    for name in (f"blk.{block}.{part}.weight" for block in (0, layers // 2, layers - 1) for part in _SAMPLED):
        if name in target.header.tensors:
            tensors[_SAMPLE + name] = _unquantised(target.read(name, _SAMPLE_ROWS))
    settings = {
        key: each for key, each in drafter.header.metadata.items() if not key.startswith("tokenizer.")
    }
    write_encoded(output, PACK_ARCHITECTURE, settings | {_VERSION_KEY: metadata.count(PACK_VERSION)}, tensors)


def _recover_projection(rows: Floats, table: Floats, drafter: Path) -> tuple[NDArray[np.float16], Floats]:
    """Returns the matrix and the offset that best map `rows` to `table`, by least squares."""
    row_mean, table_mean = rows.mean(0), table.mean(0)
    rows, table = rows - row_mean, table - table_mean
    covariances = ((rows.T @ each).astype(np.float64) for each in (rows, table))
    projection = np.linalg.lstsq(*covariances)[0].astype(np.float16)
    if np.linalg.norm(rows @ projection - table) > _MAX_RESIDUAL * np.linalg.norm(table):
        raise Eagle3Error(f"The tables of {drafter} are not made of this target's rows. Use it unpacked.")
    return projection, table_mean - row_mean @ projection


class Pack:
    """An opened `.eagle3-pack` file."""

    def __init__(self, path: Path) -> None:
        self._file = GgufRows(path)
        header = self._file.header
        if header.architecture != PACK_ARCHITECTURE or header.get(_VERSION_KEY) != PACK_VERSION:
            raise Eagle3Error(
                f"{path} is not a packed drafter of a known version. Install eagle3-gguf again."
            )

    def is_for(self, target: GgufRows) -> bool:
        """Tells whether the target has the weights that the drafter was trained on, up to quantisation."""
        if len(header_tokens(target.header)) != self._file.header.get("eagle3.vocab_size"):
            return False
        for stored in self._file.header.tensors:
            if (name := stored.removeprefix(_SAMPLE)) == stored:
                continue
            if name not in target.header.tensors:
                return False
            expected, found = self._file.read(stored), target.read(name, _SAMPLE_ROWS)
            bound = _max_rounding_error(target.tensor(name).type) * np.linalg.norm(expected)
            if expected.shape != found.shape or not np.linalg.norm(found - expected) <= bound:
                return False
        return True

    def unpack(self, target: GgufRows, output: Path) -> None:
        """Writes the complete drafter's GGUF, with its tables rebuilt from the target's rows."""
        file, header = self._file, self._file.header
        tensors = {
            name: EncodedTensor.copied(file, name) for name in header.tensors if not name.startswith("pack.")
        }
        for table, (name, rows) in _sources(file, target).items():
            shape = (len(rows), file.tensor(_OFFSET + table).shape[0])
            tensors[table] = EncodedTensor(
                shape, _TABLE_TYPES[table], self._rebuilt(table, target, name, rows)
            )
        settings = {key: each for key, each in header.metadata.items() if key != _VERSION_KEY}
        write_encoded(
            output, EAGLE3_ARCHITECTURE, settings | TargetFacts.from_header(target.header).tokenizer, tensors
        )

    def _rebuilt(
        self, table: str, target: GgufRows, name: str, rows: NDArray[np.int64]
    ) -> Iterator[NDArray[np.uint8]]:
        projection, offset = self._file.read(_PROJECTION + table), self._file.read(_OFFSET + table)
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            yield quantize(
                target.read(name, rows[start : start + _ROWS_AT_ONCE]) @ projection + offset,
                _TABLE_TYPES[table],
            )


def _max_rounding_error(kind: int) -> float:
    """Returns a generous bound on the relative error of a type. Typical errors are 2 / 2**bits."""
    block, block_bytes = GGML_QUANT_SIZES[TensorType(kind)]
    # The sample itself came from 8 bits, and a file may have been quantised twice.
    return float(3 * 2 ** (-8 * block_bytes / block) + 0.008)
