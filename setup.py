"""Builds the CPU kernels. Each library is optional: whatever fails to compile is left out."""

import platform
import runpy
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("eagle3_gguf/kernels/src")
TABLE = runpy.run_path("eagle3_gguf/kernels/variants.py")


def library(name: str, sources: tuple[str, ...], flags: tuple[str, ...] = ()) -> Extension:
    return Extension(
        f"eagle3_gguf.kernels._{name}",
        [(SOURCES / source).as_posix() for source in sources],
        depends=[header.as_posix() for header in SOURCES.glob("*.h")],
        extra_compile_args=[*TABLE["COMMON_FLAGS"], *flags],
        optional=True,
        py_limited_api=True,  # they are loaded with ctypes, and use nothing of Python
    )


class OneAtATime(build_ext):
    def build_extensions(self) -> None:
        self.parallel = None  # the variants compile the same sources to the same object files
        super().build_extensions()


variants = TABLE["variants_for"](platform.machine())
setup(
    cmdclass={"build_ext": OneAtATime},
    ext_modules=[
        library("backend", TABLE["BACKEND_SOURCES"]),
        *(library(name, TABLE["KERNEL_SOURCES"], flags) for name, flags in variants.items()),
    ],
)
