"""Ends the process after a second signal, even if its threads never finish."""

import logging
import os
import signal
import sys
import threading

from eagle3_gguf.process.signals import ENDING_SIGNALS

EXIT_SECONDS = 5.0  # After a second signal, the process has this long to stop in good order.
KILL_SECONDS = 8.0  # It is killed after this long if it cannot even exit.

# The watchdog reads the numbers of its parent's signals from a pipe, which closes when the parent ends.
_WATCHDOG = """
import os, select, signal, sys, time
parent, seconds, endings = int(sys.argv[1]), float(sys.argv[2]), set(map(int, sys.argv[3:]))
for number in endings:
    signal.signal(number, signal.SIG_IGN)
seen, deadline = 0, None
while select.select([0], [], [], deadline and max(deadline - time.monotonic(), 0))[0]:
    if not (numbers := os.read(0, 64)):
        sys.exit()
    seen += sum(number in endings for number in numbers)
    if seen > 1 and not deadline:
        deadline = time.monotonic() + seconds
if os.getppid() == parent:
    os.kill(parent, signal.SIGKILL)
"""

logger = logging.getLogger(__name__)


def _exit_now() -> None:
    logger.warning(
        "Some work did not stop within %g s of the second signal, so it is abandoned.", EXIT_SECONDS
    )
    os._exit(1)


def exit_timer() -> threading.Timer:
    """Returns a timer that, once started, ends the process without waiting for its threads."""
    timer = threading.Timer(EXIT_SECONDS, _exit_now)
    timer.daemon = True
    return timer


def start_watchdog() -> None:
    """Starts a small process that kills this one if it outlives a second signal. Windows has none.

    While native code keeps the interpreter's lock, no Python handler or timer runs. But the interpreter
    still writes each signal to its wakeup descriptor, which another process can read.
    """
    if sys.platform == "win32":
        return
    reading, writing = os.pipe()
    arguments = [str(os.getpid()), str(KILL_SECONDS), *(str(int(number)) for number in ENDING_SIGNALS)]
    try:
        os.posix_spawn(
            sys.executable,
            [sys.executable, "-I", "-S", "-c", _WATCHDOG, *arguments],
            os.environ,
            file_actions=[(os.POSIX_SPAWN_DUP2, reading, 0)],
            setpgroup=0,  # The terminal's Ctrl-C does not reach another group.
        )
    except OSError as error:
        os.close(writing)
        logger.warning("The watchdog did not start (%s). A stuck server may need kill -9.", error.strerror)
    else:
        os.set_blocking(writing, False)
        signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
    finally:
        os.close(reading)
