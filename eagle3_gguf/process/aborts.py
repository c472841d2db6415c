"""Explains why llama.cpp aborts, which nothing can catch."""

import ctypes
import os
import re
from collections.abc import Callable

from eagle3_convert.files.text import lossy_text
from eagle3_gguf.process.ggml_hooks import set_abort_callback
from eagle3_gguf.process.library import first_error, reinstall_command

_GPU_FAILURE = re.compile(r"(CUDA|ROCm|MUSA) error$")
_ON_THE_CPU = "-ngl 0 runs on the CPU alone."

_explanations: dict[str, Callable[[], str]] = {}


def explain_abort(words: str, explain: Callable[[], str]) -> None:
    """Makes an abort whose message holds `words` print the result of `explain`, and exit with status 1."""
    _explanations[words] = explain
    watch_for_aborts()


def _remedy(reason: str, backend: str) -> str:
    if "out of memory" in reason or "alloc" in reason:
        return "Lower -c or -ngl, or end the other programs that use the GPU."
    if "no kernel image" in reason or "invalid device function" in reason:
        return f"llama.cpp was built for another GPU. Run `{reinstall_command([backend])}` on this machine."
    if "driver" in reason or "toolchain" in reason:
        return f"Update the GPU's driver, which may be older than the toolkit. {_ON_THE_CPU}"
    return f"`eagle3-gguf doctor` describes the GPU, and {_ON_THE_CPU}"


def _explanation(message: str) -> str | None:
    """Returns what to tell the user, or None if the abort is a fault in llama.cpp or in this program."""
    if found := _GPU_FAILURE.search(message):
        # The backend logs its reason, and then aborts with a message that gives none.
        reason = first_error() or found[0]
        return f"\nError: The GPU failed, so the run ends here ({reason}). {_remedy(reason, found[1])}\n"
    return next((explain() for words, explain in _explanations.items() if words in message), None)


def _on_abort(data: bytes) -> None:
    message = lossy_text(data)
    if (explanation := _explanation(message)) is None:
        os.write(2, "".join(f"{line}\n" for line in (first_error(), message) if line).encode())
        return
    try:
        os.write(2, explanation.encode())
    finally:
        os._exit(1)  # If this callback returned, ggml would abort the process.


_callback = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(_on_abort)


def watch_for_aborts() -> None:
    """Makes every later abort print its reason. A failed GPU then ends the process with status 1."""
    set_abort_callback(_callback)
