"""Sets up the `eagle3-gguf` command's own process. The Python interface makes none of these changes."""

import io
import logging
import os
import signal
import sys

from eagle3_gguf.process.signals import ENDING_SIGNALS


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return ("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage()


def _fill_closed_streams() -> None:
    """Opens the null device for each standard stream that is closed, so that no file gets its number."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            stream = open(os.devnull, mode, encoding="utf-8", errors="replace")  # noqa: SIM115
            os.set_inheritable(stream.fileno(), True)
            setattr(sys, name, stream)


def set_up_output() -> None:
    """Sends our log to standard error, quietens the hub's client, and makes standard output UTF-8."""
    _fill_closed_streams()
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    for package in ("eagle3_gguf", "eagle3_convert"):
        logger = logging.getLogger(package)
        logger.handlers = [handler]
        logger.setLevel(logging.DEBUG if os.environ.get("EAGLE3_GGUF_VERBOSE") else logging.INFO)
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")  # Its failures reach the user as our one message.
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A file's name need not be valid text, and printing one must not fail.
        errors = "replace" if sys.stdout.errors == "strict" else sys.stdout.errors
        sys.stdout.reconfigure(encoding="utf-8", errors=errors)


def unwind_on_signals() -> None:
    """Makes every ending signal unwind as Ctrl-C does, so that partial files go and child processes end."""
    for number in ENDING_SIGNALS:
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda caught, _: sys.exit(128 + caught))


def discard_standard_output() -> None:
    """Points standard output at the null device, so that the flush at exit cannot fail on it."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
