"""Runs `eagle3-gguf` in a process of its own, and checks how it ended."""

import os
import subprocess
import sys

COMMAND = [sys.executable, "-m", "eagle3_gguf"]


def run_cli(*arguments, stdin=b"", env=None, command=COMMAND, **options):
    """Runs the command in a process of its own, and returns the result with its output as text."""
    done = subprocess.run(
        [*command, *map(str, arguments)],
        input=stdin,
        capture_output=True,
        env={**os.environ, **{key: str(value) for key, value in (env or {}).items()}},
        timeout=300,
        **options,
    )
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    return done


def assert_refused(done, *phrases):
    """Asserts that the command ended with one message that has these phrases, and no traceback or abort."""
    assert done.returncode in (1, 2), done.stderr
    assert "Traceback" not in done.stderr
    (message,) = [line for line in done.stderr.splitlines() if line.startswith("Error: ")]
    for phrase in phrases:
        assert phrase in message


def run_without(modules, *arguments):
    """Runs the command in a process where importing any of `modules` fails."""
    script = f"import sys; sys.modules.update(dict.fromkeys({modules!r})); import eagle3_gguf.__main__"
    return subprocess.run(
        [sys.executable, "-c", script, *map(str, arguments)], capture_output=True, text=True
    )
