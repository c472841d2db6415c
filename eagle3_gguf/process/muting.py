"""Keeps a step that is repeated, or that the user did not ask for, from logging its usual lines."""

import logging
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def muted(*names: str, up_to: int = logging.INFO) -> Iterator[None]:
    """Drops this thread's messages to the named loggers, from the info level to the level `up_to`."""
    thread = threading.get_ident()

    def passes(record: logging.LogRecord) -> bool:
        return threading.get_ident() != thread or not logging.INFO <= record.levelno <= up_to

    with ExitStack() as stack:
        for logger in map(logging.getLogger, names):
            logger.addFilter(passes)
            stack.callback(logger.removeFilter, passes)
        yield
