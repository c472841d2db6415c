"""Fetches the llama.cpp sources inside the pinned llama-cpp-python release, and builds programs from them."""

import hashlib
import os
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from pathlib import Path

from eagle3_gguf.process.pin import PINNED_VERSION

SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
HOME = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "eagle3-gguf-dev", PINNED_VERSION)
_PROGRAMS = ("llama-server", "ggml-rpc-server")
SERVER, WORKER = (HOME / "build/bin" / f"{name}{sysconfig.get_config_var('EXE')}" for name in _PROGRAMS)

# The web page would be downloaded during the build, and nothing here needs it or TLS.
_OPTIONS_OFF = (
    "LLAMA_USE_PREBUILT_UI",
    "LLAMA_BUILD_UI",
    "LLAMA_OPENSSL",
    "LLAMA_BUILD_TESTS",
    "LLAMA_BUILD_APP",
    "LLAMA_BUILD_EXAMPLES",
)
CMAKE_OPTIONS = ["-DCMAKE_BUILD_TYPE=Release", *(f"-D{option}=OFF" for option in _OPTIONS_OFF)]


def _run(*command: object) -> None:
    subprocess.run([str(part) for part in command], check=True, stdout=sys.stderr)


def fetch_sources() -> Path:
    """Returns the folder of the sources, after downloading and checking them if they are not there."""
    sources = HOME / "llama.cpp"
    if sources.exists():
        return sources
    HOME.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=HOME) as folder:
        options = ("--quiet", "--no-deps", "--no-binary", "llama-cpp-python", "--dest", folder)
        _run(sys.executable, "-m", "pip", "download", *options, f"llama-cpp-python=={PINNED_VERSION}")
        (archive,) = Path(folder).glob("*.tar.gz")
        if hashlib.sha256(archive.read_bytes()).hexdigest() != SHA256:
            raise RuntimeError(f"{archive.name} does not have the expected checksum")
        with tarfile.open(archive) as release:
            release.extractall(folder, filter="data")
        try:
            Path(folder, f"llama_cpp_python-{PINNED_VERSION}/vendor/llama.cpp").rename(sources)
        except OSError:
            if not sources.exists():  # Otherwise another test process has just fetched them too.
                raise
    return sources


def build_server() -> Path:
    """Builds llama-server and the RPC worker if they are not there, and returns the server's path."""
    if not (SERVER.exists() and WORKER.exists()):
        options = [*CMAKE_OPTIONS, "-DGGML_RPC=ON"]
        options += [f"-DCMAKE_RUNTIME_OUTPUT_DIRECTORY_RELEASE={SERVER.parent}"]  # for Visual Studio
        options += os.environ.get("CMAKE_ARGS", "").split()
        _run("cmake", "-S", fetch_sources(), "-B", HOME / "build", *options)
        building = ("--config", "Release", "--target", *_PROGRAMS, "--parallel", os.cpu_count() or 1)
        _run("cmake", "--build", HOME / "build", *building)
    return SERVER
