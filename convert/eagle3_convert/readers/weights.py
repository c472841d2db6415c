"""Reads a checkpoint's tensors a few rows at a time, from safetensors or PyTorch files."""

import math
import pickle
import warnings
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import TYPE_CHECKING, Any

import numpy as np
from gguf.utility import LocalTensor, SafetensorsLocal
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.files.inputs import DOWNLOAD_AGAIN, MIB, open_input, read_json_object, read_start
from eagle3_convert.readers.sources import Checkpoint

if TYPE_CHECKING:
    import torch

FLOAT_TYPES = ("F32", "F16", "BF16")
FP8_TYPES = ("F8_E4M3", "F8_E5M2")
EXPONENT_TYPES = ("F8_E8M0", "U8")  # powers of two, read as their bytes
ENCODED = "GGUF"  # the type of a weight whose rows are already the bytes to write

MAX_INDEX_BYTES = 64 * MIB  # An index names every matrix of every expert.
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
# This maps safetensors' name for a type to the NumPy type that stores it and to torch's name.
_TYPES = {
    "F32": ("<f4", "float32"),
    "F16": ("<f2", "float16"),
    "BF16": ("<u2", "bfloat16"),
    "F8_E4M3": ("u1", "float8_e4m3fn"),
    "F8_E5M2": ("u1", "float8_e5m2"),
    "F8_E8M0": ("u1", "float8_e8m0fnu"),
    "I64": ("<i8", "int64"),
    "I32": ("<i4", "int32"),
    "I8": ("i1", "int8"),
    "U8": ("u1", "uint8"),
    "BOOL": ("u1", "bool"),
}
_TORCH_TYPES = {f"torch.{torch_name}": name for name, (_, torch_name) in _TYPES.items()}


@dataclass(frozen=True)
class Weight:
    """One tensor of a checkpoint, whose data is read only when asked for."""

    shape: tuple[int, ...]
    type: str
    read_rows: Callable[[int, int], NDArray[Any]]  # It takes start and stop, and gives floats as float32.

    def read(self) -> NDArray[Any]:
        return self.read_rows(0, self.shape[0])

    @property
    def bytes(self) -> int:
        """Returns the tensor's size in the checkpoint."""
        return math.prod(self.shape) * np.dtype(_TYPES.get(self.type, ("u1",))[0]).itemsize


def _fp8_values(kind: str) -> NDArray[np.float32]:
    """Returns a table of the value that each of the 256 bytes has in an FP8 type."""
    codes = np.arange(256, dtype=np.uint16)
    if kind == "F8_E5M2":  # This type is the high byte of a float16.
        return (codes << 8).view(np.float16).astype(np.float32)
    # The bits are moved into a float16's fields. Its exponent's bias is greater by 8, hence the factor.
    values = ((codes & 0x80) << 8 | (codes & 0x7F) << 7).view(np.float16).astype(np.float32) * 256
    return np.where(codes & 0x7F == 0x7F, np.float32("nan"), values).astype(np.float32)


def open_weights(checkpoint: Checkpoint, prefix: str = "") -> dict[str, Weight]:
    """Returns the tensors whose names start with `prefix`.

    A shard that holds none of them is not fetched, and may be missing.
    """
    weights: dict[str, Weight] = {}
    for name in _file_names(checkpoint, prefix):
        path = checkpoint.fetch(name)
        read_start(path)  # This refuses a Git LFS pointer.
        shard = _open_safetensors(path) if name.endswith(".safetensors") else _open_pickle(path)
        if repeated := sorted(shard.keys() & weights.keys()):
            raise Eagle3Error(f"{checkpoint.argument} has {repeated[0]} in two shards. Download it again.")
        weights |= shard
    # Old checkpoints store this table, which follows from the config.
    return {
        name: weight
        for name, weight in weights.items()
        if name.startswith(prefix) and not name.endswith("rotary_emb.inv_freq")
    }


def indexed_names(checkpoint: Checkpoint) -> list[str]:
    """Returns the tensor names in the index of shards, without fetching any shard.

    The list is empty if the checkpoint is not sharded.
    """
    name = _weights_or_index(checkpoint)
    return list(_read_index(checkpoint.fetch(name))) if name.endswith(".json") else []


def _weights_or_index(checkpoint: Checkpoint) -> str:
    for name in _WEIGHT_FILES:
        if found := next(filter(checkpoint.has, (name, f"{name}.index.json")), None):
            return found
    raise checkpoint.lacks(
        f"{checkpoint.argument} has no weights: expected {' or '.join(_WEIGHT_FILES)}, or an index of "
        "shards. Download the whole checkpoint."
    )


def _read_index(index: Path) -> dict[str, str]:
    shards = read_json_object(index, MAX_INDEX_BYTES).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
        raise Eagle3Error(f"{index} has no valid weight_map. {DOWNLOAD_AGAIN}")
    return shards


def _file_names(checkpoint: Checkpoint, prefix: str) -> list[str]:
    if not (found := _weights_or_index(checkpoint)).endswith(".json"):
        return [found]
    index = checkpoint.fetch(found)
    names = sorted({shard for tensor, shard in _read_index(index).items() if tensor.startswith(prefix)})
    for name in names:
        if not name == PurePosixPath(name).name == PureWindowsPath(name).name:
            raise Eagle3Error(f"{index} names {name!r}, outside its folder. Keep the shards beside it.")
        if not checkpoint.has(name):
            raise checkpoint.lacks(
                f"{checkpoint.argument} lacks the shard {name}. Download the whole checkpoint."
            )
    return names


def _open_safetensors(path: Path) -> dict[str, Weight]:
    # safetensors checks the file but can't give NumPy bfloat16, so the bytes are read directly.
    try:
        with safe_open(path, "numpy"), SafetensorsLocal(path) as tensors:
            return {
                name: Weight(tuple(tensor.shape), tensor.dtype, partial(_read_safetensors_rows, tensor))
                for name, tensor in tensors.items()
            }
    except (SafetensorError, ValueError, OSError) as error:
        raise Eagle3Error(f"{path} is cut short or damaged ({error}). {DOWNLOAD_AGAIN}") from error


def _read_safetensors_rows(tensor: LocalTensor, start: int, stop: int) -> NDArray[Any]:
    storage = np.dtype(_TYPES[tensor.dtype][0])
    row_bytes = math.prod(tensor.shape[1:]) * storage.itemsize
    with open_input(tensor.data_range.filename) as file:
        file.seek(tensor.data_range.offset + start * row_bytes)
        rows = np.frombuffer(file.read((stop - start) * row_bytes), storage).reshape(-1, *tensor.shape[1:])
    if tensor.dtype in FP8_TYPES:
        return np.asarray(_fp8_values(tensor.dtype)[rows])
    if tensor.dtype == "BF16":
        return np.asarray(rows.astype(np.uint32) << 16).view(np.float32)
    return rows.astype(np.float32, copy=False) if tensor.dtype in FLOAT_TYPES else rows


def _open_pickle(path: Path) -> dict[str, Weight]:
    try:
        import torch
    except ImportError as error:
        raise Eagle3Error(f"Reading {path} needs PyTorch. Install it with `pip install torch`.") from error
    if torch.__version__ < "2.6":
        raise Eagle3Error(f"PyTorch before 2.6 could run code from {path}. Run `pip install -U torch`.")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        raise Eagle3Error(
            f"{path} is damaged or holds more than weights, and other pickled objects are never loaded "
            "because they can run code. Use a safetensors copy of the checkpoint."
        ) from error
    except Exception as error:  # A damaged archive fails in many ways.
        raise Eagle3Error(f"{path} is cut short or damaged. {DOWNLOAD_AGAIN}") from error
    if not isinstance(tensors, dict) or not all(isinstance(item, torch.Tensor) for item in tensors.values()):
        raise Eagle3Error(f"{path} is not a plain dictionary of tensors. Save the model's state_dict alone.")
    return {
        str(name): Weight(
            tuple(tensor.shape),
            _TORCH_TYPES.get(str(tensor.dtype), str(tensor.dtype)),
            partial(_read_torch_rows, tensor),
        )
        for name, tensor in tensors.items()
    }


def _read_torch_rows(tensor: "torch.Tensor", start: int, stop: int) -> NDArray[Any]:
    rows = (tensor.detach() if tensor.dim() else tensor.detach()[None])[start:stop]
    if _TORCH_TYPES.get(str(rows.dtype)) == "F8_E8M0":
        import torch

        rows = rows.view(torch.uint8)
    return (rows.float() if rows.is_floating_point() else rows).contiguous().numpy()
