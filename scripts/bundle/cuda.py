"""Finds this machine's CUDA toolkit, and chooses the CMake options that build llama.cpp for its card."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

SPARE_HEADERS = "cuda-headers"  # the folder of the bundle that holds them
_USUAL_TOOLKIT = "/usr/local/cuda/bin"
_SYSTEM_HEADERS = Path("/usr/include")
_OPTIONS = (
    "-DGGML_CUDA=ON",
    "-DGGML_CUDA_FA_QUANTS=f16-f16",  # Nothing here quantises a KV cache, and each other type takes time.
    "-DGGML_CUDA_NCCL=OFF",
    "-DLLAMA_ALL_WARNINGS=OFF",  # Warnings about CUDA's own headers would bury an error in the log.
    "-DCMAKE_EXE_LINKER_FLAGS=-Wl,--allow-shlib-undefined",  # The linker may not find a container's driver.
)


def _cublas_wheel() -> Path | None:
    """Returns the folder of the cuBLAS that PyTorch's wheels bring, if it is there."""
    headers = (path for folder in sys.path for path in Path(folder).glob("nvidia/*/include/cublas_v2.h"))
    return next((header.parents[1] for header in headers), None)


def _toolkit_of(compiler: str) -> Path:
    """Returns the toolkit's folder. The compiler is asked for it, because it may be a script elsewhere."""
    with suppress(OSError):
        planned = subprocess.run([compiler, "--dryrun", "-E", "-x", "cu", os.devnull], capture_output=True)
        if found := re.search(rb"^#\$ _HERE_=(.+)", planned.stderr, re.MULTILINE):
            return Path(os.fsdecode(found[1])).resolve().parent
    return Path(compiler).resolve().parents[1]


def _driver_option(toolkit: Path) -> str:
    """Returns the option that names the toolkit's stub of the driver, or that builds without linking one."""
    stubs = [*toolkit.glob("targets/*/lib/stubs/libcuda.so"), *toolkit.glob("lib*/stubs/libcuda.so")]
    return f"-DCUDA_cuda_driver_LIBRARY={stubs[0]}" if stubs else "-DGGML_CUDA_NO_VMM=ON"


def cmake_options(spare_headers: Path) -> list[str]:
    """Returns the options for CUDA. llama.cpp then compiles for the machine's own card alone.

    A toolkit that was put together from wheels may lack cuBLAS, the driver's stub and `spare_headers`.
    """
    compiler = os.environ.get("CUDACXX") or shutil.which("nvcc") or shutil.which("nvcc", path=_USUAL_TOOLKIT)
    if not compiler:
        return [*_OPTIONS]  # CMake will report that there is no toolkit.
    toolkit, last_resorts = _toolkit_of(compiler), [spare_headers]
    options = [f"-DCMAKE_CUDA_COMPILER={compiler}", f"-DCUDAToolkit_ROOT={toolkit}", _driver_option(toolkit)]
    folders = [toolkit / "include", *toolkit.glob("targets/*/include"), _SYSTEM_HEADERS]
    if not any((folder / "cublas_v2.h").exists() for folder in folders) and (wheel := _cublas_wheel()):
        last_resorts.append(wheel / "include")
        for name in ("cublas", "cublasLt"):
            options += [f"-DCUDA_{name}_LIBRARY={path}" for path in wheel.glob(f"lib/lib{name}.so.*")]
    flags = shlex.join(f"-Xcompiler=-idirafter{folder}" for folder in last_resorts)
    return [*_OPTIONS, *options, f"-DCMAKE_CUDA_FLAGS={flags}"]
