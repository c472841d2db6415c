"""Finds this machine's CUDA toolkit, and chooses the CMake options that build llama.cpp for its card."""

import os
import shutil
import sys
from pathlib import Path

_USUAL_TOOLKIT = "/usr/local/cuda/bin"
_SYSTEM_HEADERS = Path("/usr/include")
_OPTIONS = (
    "-DGGML_CUDA=ON",
    "-DGGML_CUDA_FA_QUANTS=f16-f16",  # Nothing here quantises a KV cache, and each other type takes time.
    "-DGGML_CUDA_NCCL=OFF",
    "-DCMAKE_EXE_LINKER_FLAGS=-Wl,--allow-shlib-undefined",  # The linker may not find a container's driver.
)


def _cublas_from_wheel() -> list[str]:
    """Returns the options that use the cuBLAS which PyTorch's wheels bring, or none if it is not there."""
    for folder in sys.path:
        for header in sorted(Path(folder).glob("nvidia/*/include/cublas_v2.h")):
            libraries = {
                name: path
                for name in ("cublas", "cublasLt")
                for path in header.parents[1].glob(f"lib/lib{name}.so.*")
            }
            # The wheels' folder also holds CUDA's other headers, and the toolkit's own must come first.
            return [
                f"-DCMAKE_CUDA_FLAGS=-Xcompiler=-idirafter{header.parent}",
                *(f"-DCUDA_{name}_LIBRARY={path}" for name, path in libraries.items()),
            ]
    return []


def _driver_option(toolkit: Path) -> str:
    """Returns the option that names the toolkit's stub of the driver, or that builds without linking one."""
    stubs = [*toolkit.glob("targets/*/lib/stubs/libcuda.so"), *toolkit.glob("lib*/stubs/libcuda.so")]
    return f"-DCUDA_cuda_driver_LIBRARY={stubs[0]}" if stubs else "-DGGML_CUDA_NO_VMM=ON"


def cmake_options() -> list[str]:
    """Returns the options for CUDA. llama.cpp then compiles for the machine's own card alone."""
    compiler = os.environ.get("CUDACXX") or shutil.which("nvcc") or shutil.which("nvcc", path=_USUAL_TOOLKIT)
    if not compiler:
        return [*_OPTIONS]  # CMake will report that there is no toolkit.
    toolkit = Path(compiler).resolve().parents[1]
    folders = [toolkit / "include", *toolkit.glob("targets/*/include"), _SYSTEM_HEADERS]
    has_cublas = any((folder / "cublas_v2.h").exists() for folder in folders)
    cublas = [] if has_cublas else _cublas_from_wheel()
    return [*_OPTIONS, f"-DCMAKE_CUDA_COMPILER={compiler}", _driver_option(toolkit), *cublas]
