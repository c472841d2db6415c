"""Loads llama.cpp once and keeps its log off the terminal."""

import ctypes
import importlib
import logging
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from eagle3_convert.errors import Eagle3Error
from eagle3_gguf.process.pin import PINNED_VERSION

DISCRETE_GPU, INTEGRATED_GPU = 1, 2  # types of device
_BUILD_OPTIONS = {
    "CUDA": "CUDA", "ROCm": "HIP", "Vulkan": "VULKAN", "SYCL": "SYCL", "Metal": "METAL", "MTL": "METAL",
    "RPC": "RPC",
}  # fmt: skip

logger = logging.getLogger(__name__)


def reinstall_command(backends: Iterable[str] = ()) -> str:
    """For an engine with those backends. On Windows it is for PowerShell."""
    command = f"pip install --force-reinstall --no-deps --no-cache-dir llama-cpp-python=={PINNED_VERSION}"
    options = " ".join(f"-DGGML_{_BUILD_OPTIONS[name]}=ON" for name in backends if name in _BUILD_OPTIONS)
    if not options:
        return command
    return (
        f'$env:CMAKE_ARGS="{options}"; {command}'
        if sys.platform == "win32"
        else f'CMAKE_ARGS="{options}" {command}'
    )


_REINSTALL = f"Run `{reinstall_command()}`."


def _load() -> Any:
    try:
        library = importlib.import_module("llama_cpp")
    except Exception as error:  # a missing or mismatched shared library raises several kinds
        raise Eagle3Error(f"llama-cpp-python does not load ({error}). {_REINSTALL}") from error
    if library.__version__ != PINNED_VERSION:
        raise Eagle3Error(
            f"llama-cpp-python is at {library.__version__}, and the drafter calls need exactly "
            f"{PINNED_VERSION}. {_REINSTALL}"
        )
    return library


# Untyped on purpose: its hints name C types that no caller passes. Our classes are its typed face.
lib: Any = _load()


# Passes log too, and Ctrl-C must not land in a callback there. This native function does nothing with them.
_ignore_log = ctypes.cast(lib.llama_max_devices, lib.llama_log_callback)
lib.llama_log_set(_ignore_log, None)
lib.llama_backend_init()


def ggml_address(name: str) -> int | None:
    """Found by way of libllama. The package holds several copies of ggml, each with its own backends, and
    this reaches the one in use. Windows looks only in the library named, but loads each name once."""
    libraries = [lib.llama_cpp._lib]
    if sys.platform == "win32":
        libraries += map(ctypes.CDLL, ("ggml.dll", "ggml-base.dll", "ggml-cpu.dll"))
    for library in libraries:
        with suppress(AttributeError):
            return ctypes.cast(library[f"ggml_{name}"], ctypes.c_void_p).value
    raise Eagle3Error(f"This build of llama-cpp-python lacks ggml_{name}. {_REINSTALL}")


def has_gpu() -> bool:
    """llama.cpp's own answer is also yes for a build with RPC."""
    by_type = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(ggml_address("backend_dev_by_type") or 0)
    return bool(by_type(DISCRETE_GPU) or by_type(INTEGRATED_GPU))
