"""Packs what a CUDA machine with no network needs to check and measure this project, in parts of 25 MB.

The machine needs x86-64 Linux, the CUDA toolkit, a C++ compiler, CMake, and Python with NumPy and PyTorch.
Copy the folder there, all at once or a file at a time, and run `python3 run.pyz`. See docs/devices.md.
"""

import argparse
import importlib.metadata
import json
import re
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.readers.sources import locate
from eagle3_gguf.loading.sources import ModelSources
from eagle3_gguf.models.defaults import TARGET_OF_LONE_DRAFTER
from eagle3_gguf.models.known import known_by_shape, pack_of
from tests.support.llama_source import CMAKE_OPTIONS, fetch_sources

from .cuda import SPARE_HEADERS
from .parts import split
from .run import MANIFEST

ROOT = Path(__file__).parents[2]
# These patterns choose files by their paths in llama.cpp's sources, and in the project.
_LLAMA_CPP = re.compile(
    r"CMakeLists\.txt|LICENSE|(cmake|common|include|licenses|src|tools|vendor)/.*|scripts/[^/]*\.cmake"
    r"|ggml/(?!src/ggml-(?!cpu/|cuda/)[^/]*/).*|ui/apps/chat/[^/]*\.(txt|cmake|in)"
)
_NOT_COMPILED = re.compile(r".*(\.(md|py|png|jpe?g|mp3|mp4|wav|json|ipynb)|/(tests|bench)/.*)")
_PROJECT = re.compile(
    r"LICENSE|README\.md|pyproject\.toml|setup\.py|tests/__init__\.py|(convert|scripts|tests/support)/.*\.py"
    r"|eagle3_gguf/(?!data/).*\.(py|c|h|so)|eagle3_gguf/data/.*\.jsonl|eagle3_gguf/server/page/.*"
)
# The machine has NumPy, and nothing is downloaded there.
_NEVER_PACKED = ("numpy", "hf-xet")
# pip takes only the wheels whose tags are listed. These suit glibc 2.35, as in Ubuntu 22.04, and later ones.
_PLATFORMS = ("manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 36)))
_BINDINGS = "llama-cpp-python"
_NVML = "nvidia-nvml-dev"  # llama.cpp includes nvml.h, which not every toolkit has.

Files = Iterable[tuple[Path, str]]  # each file, and its name in an archive


def _files(folder: Path, name: str, pattern: "re.Pattern[str]", below: Iterable[str] = ("",)) -> Files:
    """Returns the files whose paths in `folder` match, each to be archived in the folder `name`."""
    found = (
        path for each in below for path in (folder / each, *(folder / each).rglob("*")) if path.is_file()
    )
    relative = {path: path.relative_to(folder).as_posix() for path in sorted(found)}
    return [(path, f"{name}/{each}") for path, each in relative.items() if pattern.fullmatch(each)]


def llama_cpp_files(sources: Path) -> Files:
    """Returns the sources that llama-server needs, with the CPU's and CUDA's backends alone."""
    return [each for each in _files(sources, "llama.cpp", _LLAMA_CPP) if not _NOT_COMPILED.fullmatch(each[1])]


def project_files() -> Files:
    visible = (each.name for each in ROOT.iterdir() if not each.name.startswith("."))
    return _files(ROOT, "project", _PROJECT, visible)


def _plain_name(requirement: str) -> str:
    return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", requirement)[0]).lower()


def _requirements() -> Iterator[str]:
    """Yields what the project and llama.cpp's Python bindings need, without their extras."""
    for name in ("eagle3-gguf", _BINDINGS):
        for requirement in importlib.metadata.requires(name) or ():
            if "extra ==" not in requirement and _plain_name(requirement) != _BINDINGS:
                yield requirement


def package_files(folder: Path, python: str, installed: Iterable[str]) -> Files:
    """Downloads the wheels that the machine lacks, and returns their files."""
    wheels, packages = folder / "wheels", folder / "packages"
    platforms = [f"--platform={each}_x86_64" for each in _PLATFORMS]
    options = ["--quiet", "--only-binary=:all:", f"--python-version={python}", f"--dest={wheels}", *platforms]
    if subprocess.run(
        [sys.executable, "-m", "pip", "download", *options, _NVML, *_requirements()]
    ).returncode:
        raise Eagle3Error(
            f"pip cannot download the wheels for Python {python}. Check --python and the network."
        )
    # Their files take less room in our archive than in their own, and the machine then needs no pip.
    left_out = set(map(_plain_name, (*_NEVER_PACKED, *installed)))
    for path in wheels.glob("*.whl"):
        if _plain_name(path.name.partition("-")[0]) not in left_out:
            with zipfile.ZipFile(path) as wheel:
                wheel.extractall(packages)
    # The project runs from its sources, and asks only for its own version.
    version = importlib.metadata.version("eagle3-gguf")
    (metadata := packages / f"eagle3_gguf-{version}.dist-info").mkdir()
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: eagle3-gguf\nVersion: {version}\n")
    bindings = Path(str(importlib.metadata.distribution(_BINDINGS).locate_file("llama_cpp")))
    return [
        *_files(packages, "packages", re.compile("(?!nvidia/).*")),
        *((header, f"{SPARE_HEADERS}/{header.name}") for header in packages.glob("nvidia/*/include/*.h")),
        *_files(bindings, "packages/llama_cpp", re.compile(r"[^/]*\.py")),
    ]


def _archive(path: Path, files: Files) -> Path:
    """Writes a compressed tar file. Quantised weights gain nothing from a slow method, so they get gzip."""
    with tarfile.open(path, "w:xz" if path.suffix == ".xz" else "w:gz", dereference=True) as archive:
        for source, name in files:
            archive.add(source, name)
    return path


def write_runner(path: Path, manifest: dict[str, object]) -> None:
    """Writes the program that runs on the machine, as one file that also holds the manifest."""
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as program:
        for module in Path(__file__).parent.glob("*.py"):
            program.write(module, f"bundle/{module.name}")
        program.writestr(f"bundle/{MANIFEST}", json.dumps(manifest))
        program.writestr("__main__.py", "from bundle.run import main\n\nmain()\n")


def pack(output: Path, model: str, python: str, installed: Iterable[str]) -> None:
    target = ModelSources.locate(model, None, no_draft=True).target_file()
    drafters = [pack_of(each.target) for each in known_by_shape(locate(target)) if not each.published]
    if not drafters:
        raise Eagle3Error(f"{model} has no bundled drafter. Give --model a SmolLM2 Instruct model.")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        code = [
            *llama_cpp_files(fetch_sources()),
            *project_files(),
            *package_files(folder, python, installed),
        ]
        weights = [(target, target.name), *((path, f"project/{path.relative_to(ROOT)}") for path in drafters)]
        output.mkdir(parents=True, exist_ok=True)
        parts = {
            "code": split(_archive(folder / "code.tar.xz", code), output),
            "model": split(_archive(folder / "model.tar.gz", weights), output),
        }
    write_runner(
        output / "run.pyz", {"parts": parts, "python": python, "model": target.name, "cmake": CMAKE_OPTIONS}
    )
    for each in ("run.pyz", *parts["code"], *parts["model"]):
        print(f"{(output / each).stat().st_size / 1e6:5.1f} MB  {output / each}")


def main() -> None:
    parser = argparse.ArgumentParser(
        "gpu_bundle", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("--output", type=Path, default=Path("gpu-bundle"), help="default: gpu-bundle, which git ignores")
    add("--python", default="3.12", help="the machine's version of Python (default: 3.12)")
    add("--model", default=f"{TARGET_OF_LONE_DRAFTER}:Q4_0", help="a target with a bundled drafter")
    add(
        "--installed", nargs="*", default=[], metavar="PACKAGE", help="leave out the wheels of these packages"
    )
    options = parser.parse_args()
    try:
        pack(options.output, options.model, options.python, options.installed)
    except (Eagle3Error, OSError) as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
