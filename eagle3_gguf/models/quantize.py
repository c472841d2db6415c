"""Runs llama.cpp's quantiser in a child process, because nothing else can interrupt it."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType as TensorType

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.files.outputs import MAKE_ROOM
from eagle3_convert.files.text import lossy_text
from eagle3_gguf.process.library import lib
from eagle3_gguf.process.llama_log import logging_call, take_error

# These types need no importance matrix. llama-quantize's short names for them work too.
_TYPES = "Q2_K Q3_K_S Q3_K_M Q3_K_L IQ4_NL IQ4_XS Q4_0 Q4_1 Q4_K_S Q4_K_M Q5_0 Q5_1 Q5_K_S Q5_K_M Q6_K Q8_0"
QUANTISATIONS = {name: name for name in _TYPES.split()} | {f"Q{bits}_K": f"Q{bits}_K_M" for bits in (3, 4, 5)}


def quantize(source: Path, output: Path, quantisation: str, imatrix: Path | None = None) -> None:
    """Quantises a GGUF. `imatrix` is an importance matrix, with which the embedding is quantised alike."""
    # The child looks for modules where this process does, not in the working directory.
    script = f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import _main; _main()"
    command = [sys.executable, "-c", script, str(source), str(output), QUANTISATIONS[quantisation]]
    child = subprocess.run([*command, str(imatrix or "")], capture_output=True, check=False)
    if child.returncode != 0:
        cause = (
            lossy_text(child.stderr).strip().rpartition("\n")[2] or f"it ended with status {child.returncode}"
        )
        raise Eagle3Error(
            f"llama.cpp could not quantise to {quantisation} in {output.parent}: {cause}. "
            f"The usual cause is a full disk. {MAKE_ROOM}"
        )


def _main() -> None:
    source, output, quantisation, imatrix = sys.argv[1:]
    params = lib.llama_model_quantize_default_params()
    params.ftype = getattr(lib, f"LLAMA_FTYPE_MOSTLY_{quantisation}")
    if imatrix:
        squares = {
            name.encode(): np.square(sizes, dtype=np.float32) for name, sizes in np.load(imatrix).items()
        }
        entries = [(name, np.ctypeslib.as_ctypes(each), len(each)) for name, each in squares.items()]
        params.imatrix = (lib.llama_model_imatrix_data * (len(entries) + 1))(*entries)  # The last is empty.
        params.token_embedding_type = TensorType[quantisation]
    with logging_call():
        if lib.llama_model_quantize(os.fsencode(source), os.fsencode(output), ctypes.byref(params)) != 0:
            sys.exit(take_error())
