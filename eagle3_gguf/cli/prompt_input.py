"""Collects the prompt of `generate` from its argument, a file and standard input."""

import logging
import os
import stat
import sys
import threading
from pathlib import Path

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.files.inputs import read_stream, read_text

_QUIET_SECONDS = 3.0
_WAITING = "Waiting for the end of standard input, which is added to the prompt. </dev/null leaves it out."

logger = logging.getLogger(__name__)


def _is_piped(file: Path | None) -> bool:
    """Returns whether standard input is a pipe or a file, and is not the one that -f names."""
    try:
        status = os.fstat(sys.stdin.fileno())
    except (AttributeError, OSError, ValueError):  # A Python caller may have replaced it, or closed it.
        return False
    return not stat.S_ISCHR(status.st_mode) and not (file and os.path.samestat(status, file.stat()))


def _read_standard_input() -> str:
    return read_stream(sys.stdin.buffer, "Standard input").removesuffix("\n")


def _read_beside_a_prompt() -> str:
    """Reads standard input, and explains a long wait, since a caller may have left a pipe open by chance."""
    note = threading.Timer(_QUIET_SECONDS, logger.info, [_WAITING])
    note.start()
    try:
        return _read_standard_input()
    finally:
        note.cancel()


def read_prompt(argument: str | None, flag: str | None, file: Path | None) -> str:
    """Returns the prompt, after any piped text and a blank line. It refuses an empty one."""
    if sum(each is not None for each in (argument, flag, file)) > 1:
        raise Eagle3Error("There are two prompts. Give only one of PROMPT, -p and -f.")
    # As in llama.cpp, the newline that ends a file is not part of the prompt.
    prompt = read_text(file).removesuffix("\n") if file else argument if flag is None else flag
    if prompt is None:
        prompt = "" if sys.stdin is None or sys.stdin.isatty() else _read_standard_input()
    elif _is_piped(file) and (piped := _read_beside_a_prompt()).strip():
        prompt = f"{piped}\n\n{prompt}" if prompt else piped
    if not prompt:
        raise Eagle3Error(
            "The prompt is empty. Give it as an argument, in a file with -f, or on standard input."
        )
    return prompt
