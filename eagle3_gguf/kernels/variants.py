"""This module lists the kernels' sources and instruction sets. The build runs it too, so it stands alone."""

import zlib
from pathlib import Path

BACKEND_SOURCES = (
    "cell_map.c", "cpu.c", "device.c", "graph.c", "memory.c", "nodes.c", "outputs.c", "remote.c",
    "scale_rows.c", "scatter.c", "slices.c", "taps.c", "team.c", "weights.c",
)  # fmt: skip
KERNEL_SOURCES = ("tiles.c", "attention.c", "expand.c", "guesses.c", "pack.c", "product.c")
# Contraction is off because results would differ between kernels if the compiler chose where to fuse a
# multiplication with an addition.
COMMON_FLAGS = (
    "-std=gnu11",
    "-O3",
    "-g0",
    "-ffp-contract=off",
    "-fno-strict-aliasing",
    "-fvisibility=hidden",
)
# On Windows, GCC spills vectors to a stack that it has not aligned for them, so no move may assume alignment.
# Linking statically leaves the libraries independent of MinGW's own.
MINGW_FLAGS = ("-Wa,-muse-unaligned-vector-move", "-static")

_AVX2 = ("-mavx2", "-mfma", "-mf16c")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512bw", "-DE3_AVX512")
# For each CPU architecture, this maps each library's name to its compiler flags.
VARIANTS: dict[str, dict[str, tuple[str, ...]]] = {
    "x86_64": {
        "avx2": _AVX2,
        "avxvnni": (*_AVX2, "-mavxvnni", "-DE3_VNNI"),
        "avx512": _AVX512,
        "avx512vnni": (*_AVX512, "-mavx512vnni", "-DE3_VNNI"),
    },
    "aarch64": {
        "dotprod": ("-march=armv8.2-a+dotprod",),
        "i8mm": ("-march=armv8.2-a+dotprod+i8mm",),
    },
}


def source_stamp(folder: Path) -> int:
    """Returns a checksum of the C sources in `folder`."""
    return zlib.crc32(b"".join(path.read_bytes() for path in sorted(folder.glob("*.[ch]"))))


def variants_for(machine: str) -> dict[str, tuple[str, ...]]:
    """Returns the libraries to build for `machine`, which is a value of `platform.machine()`."""
    return VARIANTS.get({"amd64": "x86_64", "arm64": "aarch64"}.get(machine.lower(), machine), {})
