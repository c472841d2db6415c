"""Marks the tests that cannot run on every system."""

import shutil
import sys

import pytest

from eagle3_convert.targets.facts import TAPPED_ARCHITECTURES

WINDOWS = sys.platform == "win32"
LACKS_KERNELS = WINDOWS and not shutil.which("gcc")  # Anywhere else, missing kernels are a failure.
_NO_KERNELS = "on Windows, our C libraries need MinGW-w64"

needs_kernels = pytest.mark.skipif(LACKS_KERNELS, reason=_NO_KERNELS)
sends_signals = pytest.mark.skipif(
    WINDOWS, reason="Windows cannot send one process a signal that it can catch"
)


def needs_posix(feature):
    return pytest.mark.skipif(WINDOWS, reason=f"Windows has no {feature}")


def tapping(architectures):
    """Returns them as parameters. Those whose hidden states llama.cpp can't extract need our C library."""
    return [
        pytest.param(name, marks=() if name in TAPPED_ARCHITECTURES else needs_kernels)
        for name in architectures
    ]


def require_kernels():
    """Skips as `needs_kernels` does: the rest of a test, or a module that loads them on import."""
    if LACKS_KERNELS:
        pytest.skip(_NO_KERNELS, allow_module_level=True)
