"""Builds the CPU kernels. Each library is optional: whatever fails to compile is left out."""

import copy
import os
import platform
import runpy
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("eagle3_gguf/kernels/src")
TABLE = runpy.run_path("eagle3_gguf/kernels/variants.py")
# A universal Python would also compile for the Mac's other architecture, which these flags don't fit.
ARCHITECTURE = ["-arch", platform.machine()] if platform.system() == "Darwin" else []


def library(name: str, sources: tuple[str, ...], flags: tuple[str, ...] = ()) -> Extension:
    return Extension(
        f"eagle3_gguf.kernels._{name}",
        [(SOURCES / source).as_posix() for source in sources],
        depends=[path.as_posix() for path in SOURCES.glob("*.[ch]")],
        define_macros=[("E3_STAMP", f"{TABLE['source_stamp'](SOURCES)}u")],
        extra_compile_args=[*TABLE["COMMON_FLAGS"], *ARCHITECTURE, *flags],
        extra_link_args=[*ARCHITECTURE, "-pthread"],
        optional=True,
        py_limited_api=True,  # they are loaded with ctypes, and use nothing of Python
    )


class InParallel(build_ext):
    """Builds the libraries side by side. They share sources, so each needs its own folder for objects."""

    def build_extensions(self) -> None:
        self.parallel = os.cpu_count()
        super().build_extensions()

    def build_extension(self, extension: Extension) -> None:
        if platform.system() == "Windows":
            self.build_with_mingw(extension)
            return
        command = copy.copy(self)
        command.build_temp = str(Path(self.build_temp, extension.name))
        build_ext.build_extension(command, extension)

    def build_with_mingw(self, extension: Extension) -> None:
        """The sources are GNU C, which Python's usual compiler on Windows cannot read."""
        output = Path(self.get_ext_fullpath(extension.name))
        output.parent.mkdir(parents=True, exist_ok=True)
        flags = [*extension.extra_compile_args, *extension.extra_link_args, *TABLE["MINGW_FLAGS"]]
        flags += [f"-D{name}={value}" for name, value in extension.define_macros]
        self.spawn([os.environ.get("CC", "gcc"), "-shared", *flags, *extension.sources, "-o", str(output)])


def libraries() -> list[Extension]:
    variants = TABLE["variants_for"](platform.machine())
    return [
        library("backend", TABLE["BACKEND_SOURCES"], ("-pthread",)),
        *(library(name, TABLE["KERNEL_SOURCES"], flags) for name, flags in variants.items()),
    ]


# One wheel serves every Python, but setuptools refuses that tag on a free-threaded one.
wheel = {} if sysconfig.get_config_var("Py_GIL_DISABLED") else {"py_limited_api": "cp310"}
setup(cmdclass={"build_ext": InParallel}, ext_modules=libraries(), options={"bdist_wheel": wheel})
