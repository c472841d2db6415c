"""Loads llama.cpp. Importing this module initialises its backends and silences its log."""

import ctypes
import importlib
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from eagle3_convert.errors import Eagle3Error
from eagle3_gguf.process.pin import PINNED_VERSION

DISCRETE_GPU, INTEGRATED_GPU = 1, 2  # ggml's types of device
_BUILD_OPTIONS = {
    "CUDA": "CUDA", "ROCm": "HIP", "Vulkan": "VULKAN", "SYCL": "SYCL", "Metal": "METAL", "MTL": "METAL",
    "RPC": "RPC",
}  # fmt: skip


def reinstall_command(backends: Iterable[str] = ()) -> str:
    """Returns the command that rebuilds llama.cpp with those backends. On Windows it is for PowerShell."""
    command = f"pip install --force-reinstall --no-deps --no-cache-dir llama-cpp-python=={PINNED_VERSION}"
    options = " ".join(f"-DGGML_{_BUILD_OPTIONS[name]}=ON" for name in backends if name in _BUILD_OPTIONS)
    if not options:
        return command
    return (
        f'$env:CMAKE_ARGS="{options}"; {command}'
        if sys.platform == "win32"
        else f'CMAKE_ARGS="{options}" {command}'
    )


REINSTALL = f"Run `{reinstall_command()}`."


def _load() -> Any:
    try:
        library = importlib.import_module("llama_cpp")
    except Exception as error:  # A missing or mismatched shared library raises several kinds.
        raise Eagle3Error(f"llama-cpp-python does not load ({error}). {REINSTALL}") from error
    if library.__version__ != PINNED_VERSION:
        raise Eagle3Error(
            f"llama-cpp-python is at {library.__version__}, and the drafter calls need exactly "
            f"{PINNED_VERSION}. {REINSTALL}"
        )
    return library


# The bindings are untyped on purpose, because their hints name C types that no caller passes.
lib: Any = _load()

# llama.cpp also logs during passes, where Ctrl-C must not land inside a Python callback. So the log goes to
# a native function that takes no arguments and has no effect.
_ignore_log = ctypes.cast(lib.llama_max_devices, lib.llama_log_callback)


def silence_log() -> None:
    lib.llama_log_set(_ignore_log, None)


silence_log()
lib.llama_backend_init()


def ggml_address(name: str) -> int | None:
    """Returns the address of the function `ggml_<name>` in the copy of ggml that libllama uses.

    The package holds several copies of ggml, each with its own backends, so the search starts at libllama.
    Windows looks only in the library that is named, but it loads each name once.
    """
    libraries = [lib.llama_cpp._lib]
    if sys.platform == "win32":
        libraries += map(ctypes.CDLL, ("ggml.dll", "ggml-base.dll", "ggml-cpu.dll"))
    for library in libraries:
        with suppress(AttributeError):
            return ctypes.cast(library[f"ggml_{name}"], ctypes.c_void_p).value
    raise Eagle3Error(f"This build of llama-cpp-python lacks ggml_{name}. {REINSTALL}")
