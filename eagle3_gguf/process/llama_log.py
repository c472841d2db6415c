"""Routes llama.cpp's log to Python's, during the calls whose log matters."""

import logging
import signal
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from eagle3_gguf.process.library import _ignore_log, lib
from eagle3_gguf.process.signals import ENDING_SIGNALS

logger = logging.getLogger(__name__)
_ERROR_LEVEL = 4
_errors: deque[str] = deque(maxlen=16)
_recording = threading.local()


def _log(level: int, text: bytes, _: object) -> None:
    if line := text.decode(errors="replace").strip():
        logger.debug("%s", line)
        if (lines := getattr(_recording, "lines", None)) is not None:
            lines.append(line)
        if level == _ERROR_LEVEL:
            _errors.append(line)


_log_callback = lib.llama_log_callback(_log)
_listeners = 0
_listeners_lock = threading.RLock()


def take_error() -> str:
    """Why the last call failed. llama.cpp logs the cause first and generalities after."""
    cause = _errors[0] if _errors else "llama.cpp gave no reason"
    _errors.clear()
    return cause.partition(": ")[2].removeprefix("error loading model: ") or cause


@contextmanager
def recording_log() -> Iterator[list[str]]:
    """The lines of this thread's logging calls."""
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
                lib.llama_log_set(_ignore_log, None)


@contextmanager
def logging_call() -> Iterator[list[int]]:
    """Wrap a call whose log matters. A signal handler that raised inside the log callback would be printed
    and then ignored, so signals wait until the call is over. Yields the list of those that are waiting."""
    _errors.clear()
    waiting: list[int] = []
    on_main_thread = threading.current_thread() is threading.main_thread()
    handlers = {
        number: signal.signal(number, lambda caught, _: waiting.append(caught))
        for number in ENDING_SIGNALS
        if on_main_thread and callable(signal.getsignal(number))
    }
    try:
        with _listening():
            yield waiting
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if waiting:
            signal.raise_signal(waiting[0])
