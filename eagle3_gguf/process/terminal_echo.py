"""Keeps the terminal from echoing keys while `chat` draws a reply."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_LOCAL_MODES = 3  # their index among a terminal's attributes


@contextmanager
def no_echo() -> Iterator[None]:
    """Turns off the echo of standard input, which must be a terminal. What is typed meanwhile is kept.

    An echoed Enter or ^C can move the cursor down a line, and each redrawing would then leave a line behind.
    """
    if sys.platform == "win32":  # Its console echoes only while a program reads.
        yield
        return
    import termios

    before, quiet = termios.tcgetattr(sys.stdin), termios.tcgetattr(sys.stdin)
    # Without NOFLSH, Ctrl-C would also discard output that is on its way, with the cursor's movements.
    quiet[_LOCAL_MODES] = quiet[_LOCAL_MODES] & ~termios.ECHO | termios.NOFLSH
    termios.tcsetattr(sys.stdin, termios.TCSANOW, quiet)
    try:
        yield
    finally:
        with suppress(termios.error):  # The terminal may have hung up.
            termios.tcsetattr(sys.stdin, termios.TCSANOW, before)
