"""Routes llama.cpp's log to Python's, during the calls whose log matters."""

import logging
import signal
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from eagle3_convert.files.text import lossy_text
from eagle3_gguf.process.forks import watched_lock
from eagle3_gguf.process.library import ERROR_LEVEL, first_lines, lib, silence_log
from eagle3_gguf.process.signals import ENDING_SIGNALS, handling_signals

# Programs configure this logger by its released name.
logger = logging.getLogger("eagle3_gguf.llama.library")

_errors: deque[str] = deque(maxlen=16)
_recording = threading.local()
_listeners = 0
_listeners_lock = watched_lock()


def _log(level: int, text: bytes, _: object) -> None:
    first_lines.setdefault(level, text)
    if line := lossy_text(text).strip():
        logger.debug("%s", line)
        if (lines := getattr(_recording, "lines", None)) is not None:
            lines.append(line)
        if level == ERROR_LEVEL:
            _errors.append(line)


_log_callback = lib.llama_log_callback(_log)


def take_error() -> str:
    """Returns why the last call failed. llama.cpp logs the cause first, and general remarks after it."""
    cause = _errors[0] if _errors else "llama.cpp gave no reason"
    _errors.clear()
    return cause.partition(": ")[2].removeprefix("error loading model: ") or cause


@contextmanager
def recording_log() -> Iterator[list[str]]:
    """Yields a list that collects the lines which this thread logs inside a `logging_call`."""
    _recording.lines = lines = list[str]()
    try:
        yield lines
    finally:
        _recording.lines = None


@contextmanager
def _listening() -> Iterator[None]:
    global _listeners
    with _listeners_lock:
        _listeners += 1
        lib.llama_log_set(_log_callback, None)
    try:
        yield
    finally:
        with _listeners_lock:
            _listeners -= 1
            if not _listeners:
                silence_log()


@contextmanager
def logging_call() -> Iterator[list[int]]:
    """Wraps a call into llama.cpp whose log matters, and yields the list of signals that are waiting.

    An exception that a signal handler raised inside the log callback would be printed and then ignored, so
    signals wait until the call is over.
    """
    _errors.clear()
    first_lines.clear()
    waiting: list[int] = []
    on_main_thread = threading.current_thread() is threading.main_thread()
    handled = [number for number in ENDING_SIGNALS if on_main_thread and callable(signal.getsignal(number))]
    try:
        with handling_signals(handled, lambda caught, _: waiting.append(caught)), _listening():
            yield waiting
    finally:
        if waiting:
            signal.raise_signal(waiting[0])
