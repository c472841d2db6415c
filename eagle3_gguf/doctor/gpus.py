"""Finds the system's GPUs, whichever backends llama.cpp was built with."""

import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from eagle3_convert.files.text import lossy_text

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_PCI_MAKERS = {"0x10de": "NVIDIA", "0x1002": "AMD", "0x8086": "Intel"}
_DISPLAY_CLASS = "0x03"
_TEGRA = Path("/etc/nv_tegra_release")  # A Jetson's GPU is not on a PCI bus.
# These are the backends that can drive each maker's GPUs. The first is the one to recommend.
BACKENDS = {
    "NVIDIA": ("CUDA", "Vulkan"),
    "AMD": ("Vulkan", "ROCm"),
    "Intel": ("Vulkan", "SYCL"),
    "Apple": ("Metal", "MTL"),
}
BUILD_NEEDS = {
    "CUDA": "the CUDA toolkit",
    "Vulkan": "the Vulkan SDK (Debian 12's packages are too old)",
    "Metal": "Xcode's command line tools and an arm64 Python",
}


class SystemGpu(NamedTuple):
    """A GPU that the operating system or its driver reports."""

    maker: str
    name: str

    def is_driven_by(self, backends: Collection[str]) -> bool:
        return any(backend in backends for backend in BACKENDS[self.maker])


def _output_lines(program: str, *arguments: str) -> list[str]:
    """Returns the non-empty lines that a program prints, or none if it is missing or fails."""
    with suppress(OSError, subprocess.SubprocessError):
        if path := shutil.which(program):
            done = subprocess.run([path, *arguments], capture_output=True, timeout=10, check=True)
            return [line.strip() for line in lossy_text(done.stdout).splitlines() if line.strip()]
    return []


def cuda_toolkit_version() -> tuple[int, int] | None:
    """Returns the major and minor version of the CUDA toolkit, if its compiler is on the PATH."""
    found = re.search(r"release (\d+)\.(\d+)", " ".join(_output_lines("nvcc", "--version")))
    return (int(found[1]), int(found[2])) if found else None


def _gpus_from_system() -> Iterator[SystemGpu]:
    if sys.platform == "win32":
        query = "(Get-CimInstance Win32_VideoController).Name"
        for name in _output_lines("powershell", "-NoProfile", "-Command", query):
            yield from (SystemGpu(maker, name) for maker in BACKENDS if maker in name)
    if sys.platform == "darwin" and platform.machine() == "arm64":
        yield SystemGpu("Apple", "Apple silicon")
    if _TEGRA.exists():
        yield SystemGpu("NVIDIA", "NVIDIA Jetson")
    for folder in sorted(_PCI_DEVICES.glob("*")):
        with suppress(OSError, KeyError):
            kind, maker = (lossy_text((folder / name).read_bytes()).strip() for name in ("class", "vendor"))
            if kind.startswith(_DISPLAY_CLASS):
                yield SystemGpu(_PCI_MAKERS[maker], f"{_PCI_MAKERS[maker]} GPU at {folder.name}")


def find_gpus() -> list[SystemGpu]:
    """Returns the system's GPUs, with those of the most capable maker first."""
    named = [
        SystemGpu("NVIDIA", name)
        for name in _output_lines("nvidia-smi", "--query-gpu=name", "--format=csv,noheader")
    ]
    others = [gpu for gpu in _gpus_from_system() if not (named and gpu.maker == "NVIDIA")]
    return sorted(named + others, key=lambda gpu: list(BACKENDS).index(gpu.maker))
