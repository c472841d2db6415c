"""Marks for the tests that cannot run on every system."""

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
    """As parameters. Where llama.cpp has no taps, ours come from C."""
    return [
        pytest.param(name, marks=() if name in TAPPED_ARCHITECTURES else needs_kernels)
        for name in architectures
    ]


def require_kernels():
    """As `needs_kernels`, for the rest of a test, or for a module that loads them while it is collected."""
    if WINDOWS:
        pytest.skip(_NO_KERNELS, allow_module_level=True)
