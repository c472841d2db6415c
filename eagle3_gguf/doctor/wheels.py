"""Chooses one of the wheels that llama-cpp-python's makers publish, which install with no compiler."""

from eagle3_gguf.doctor.gpus import BACKENDS, SystemGpu, cuda_toolkit_version
from eagle3_gguf.process.library import install_command
from eagle3_gguf.process.pin import PINNED_VERSION

INDEXES = "https://abetlen.github.io/llama-cpp-python/whl"
_CUDA_VERSIONS = ((11, 8), (12, 1), (12, 2), (12, 3), (12, 4), (12, 5), (13, 0), (13, 2))


def index_for(gpu: SystemGpu) -> str:
    """Returns the name of the index whose wheels can drive this GPU.

    A CUDA wheel loads the toolkit's libraries, so it needs a toolkit of its major version that is no older.
    A Vulkan wheel needs only the driver.
    """
    if "CUDA" in BACKENDS[gpu.maker] and (toolkit := cuda_toolkit_version()):
        fitting = [version for version in _CUDA_VERSIONS if version[0] == toolkit[0] and version <= toolkit]
        if fitting:
            return "cu{}{}".format(*max(fitting))
    return "metal" if "Metal" in BACKENDS[gpu.maker] else "vulkan"


def wheel_command(index: str) -> str:
    """Returns the command that installs a wheel from that index. It changes nothing if there is none."""
    options = f"--force-reinstall --no-deps --only-binary :all: --index-url {INDEXES}/{index}"
    return f"{install_command()} {options} llama-cpp-python=={PINNED_VERSION}"
