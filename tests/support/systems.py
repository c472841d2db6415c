"""Marks the tests that cannot run on every system."""

import sys

import pytest

from eagle3_convert.targets.facts import TAPPED_ARCHITECTURES

WINDOWS = sys.platform == "win32"
# Anywhere else, missing kernels are a failure.
_NO_KERNELS = "our C libraries are not built on Windows"

needs_kernels = pytest.mark.skipif(WINDOWS, reason=_NO_KERNELS)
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
    if WINDOWS:
        pytest.skip(_NO_KERNELS, allow_module_level=True)
