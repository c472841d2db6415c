"""Loads llama.cpp. Importing this module initialises its backends and silences its log."""

import atexit
import ctypes
import importlib
import shlex
import sys
from collections.abc import Iterable
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.files.text import lossy_text
from eagle3_gguf.process.pin import PINNED_VERSION

DISCRETE_GPU, INTEGRATED_GPU = 1, 2  # ggml's types of device
ERROR_LEVEL = 4  # in ggml's log
_BUILD_OPTIONS = {
    "CUDA": "CUDA", "ROCm": "HIP", "Vulkan": "VULKAN", "SYCL": "SYCL", "Metal": "METAL", "MTL": "METAL",
    "RPC": "RPC",
}  # fmt: skip


def install_command() -> str:
    """Returns the start of a command that installs into this environment. One that uv made has no pip."""
    return "pip install" if find_spec("pip") else f"uv pip install --python {shlex.quote(sys.executable)}"


def reinstall_command(backends: Iterable[str] = ()) -> str:
    """Returns the command that rebuilds llama.cpp with those backends. On Windows it is for PowerShell."""
    command = (
        f"{install_command()} --force-reinstall --no-deps --no-cache-dir llama-cpp-python=={PINNED_VERSION}"
    )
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

first_lines: dict[int, bytes] = {}  # the first line at each level of the log, since this was last cleared

# llama.cpp also logs during passes, where Ctrl-C must not land inside a callback. A built-in method runs no
# Python code, so no signal handler can run inside it.
_keep_first_lines = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p)(first_lines.setdefault)
_quiet_log = ctypes.cast(_keep_first_lines, lib.llama_log_callback)


def silence_log() -> None:
    """Drops llama.cpp's log, except for what `first_error` needs."""
    lib.llama_log_set(_quiet_log, None)


def first_error() -> str:
    """Returns the first error that llama.cpp has logged since the last pass or load began, if any."""
    return lossy_text(first_lines.get(ERROR_LEVEL, b"")).strip()


def metal_failure() -> str:
    """Returns why Metal failed the work that was last waited for, if it did. It says so only in the log."""
    return cause if "command buffer" in (cause := first_error()) else ""


@atexit.register
def _detach_log() -> None:
    """Sends the log to a native function that has no effect, because backends still log after Python ends."""
    global _quiet_log
    _quiet_log = ctypes.cast(lib.llama_max_devices, lib.llama_log_callback)
    silence_log()


silence_log()
lib.llama_backend_init()
# A backend that cannot start, such as CUDA with an old driver, logs why and then offers no device.
START_UP_ERROR = first_error()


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
