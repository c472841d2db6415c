"""Collects the prompt of `generate` from its argument, a file and standard input."""

import logging
import os
import select
import stat
import sys
from pathlib import Path

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.files.inputs import read_stream, read_text

_QUIET_SECONDS, _MAX_WAIT_SECONDS = 3.0, 20.0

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


def _has_input(seconds: float) -> bool:
    """Returns whether standard input begins or ends in time. On Windows, which cannot poll, it is True."""
    return sys.platform == "win32" or bool(select.select([sys.stdin], [], [], seconds)[0])


def _read_beside_a_prompt() -> str:
    """Reads standard input if it begins in time, since a caller may have left a pipe open by chance."""
    if not _has_input(_QUIET_SECONDS):
        logger.info("Waiting for standard input, which is added to the prompt. </dev/null leaves it out.")
        if not _has_input(_MAX_WAIT_SECONDS - _QUIET_SECONDS):
            logger.warning(
                "Standard input gave nothing in %.0f seconds, so the prompt stands alone. "
                "Save a slow command's output to a file first, and pipe that.",
                _MAX_WAIT_SECONDS,
            )
            return ""
    return _read_standard_input()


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
