"""Installs the project in each way that users do, and generates with each copy from outside the checkout.

python scripts/check_installs.py wheelhouse python3.10 python3.14

The folder holds our wheel and one of llama-cpp-python. With each Python, our wheel and the checkout's last
commit are both installed by pip and by `uv tool install`. It needs git and uv on the PATH.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

_ROOT = Path(__file__).resolve().parents[1]
_GENERATE = (
    "generate",
    "Count to ten.",
    "-m",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "--chain",
    "2",
    "-n",
    "20",
)


def _with_pip(python: str, package: str, engine: Path, folder: Path) -> Path:
    subprocess.run([python, "-m", "venv", folder], check=True)
    programs = folder / ("Scripts" if sys.platform == "win32" else "bin")
    subprocess.run([programs / "pip", "install", "--quiet", engine, package], check=True)
    return programs


def _with_uv(python: str, package: str, engine: Path, folder: Path) -> Path:
    places = {"UV_TOOL_DIR": str(folder / "tools"), "UV_TOOL_BIN_DIR": str(folder / "bin")}
    command = ["uv", "tool", "install", "--quiet", "--python", python, "--with", str(engine), package]
    subprocess.run(command, check=True, env=os.environ | places)
    return folder / "bin"


def _fault_of(program: Path) -> str | None:
    """Returns why an installed copy does not draft on our kernels, if it does not."""
    done = subprocess.run([program, *_GENERATE, "--json"], cwd=program.parent, capture_output=True, text=True)
    if done.returncode or "kernels" in done.stderr:
        return done.stderr
    return None if json.loads(done.stdout)["stats"]["draft_n"] else "it drafted nothing"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("wheelhouse", type=lambda path: Path(path).resolve())
    parser.add_argument("pythons", nargs="+")
    options = parser.parse_args()
    (engine,) = options.wheelhouse.glob("llama_cpp_python-*.whl")
    (wheel,) = options.wheelhouse.glob("eagle3_gguf-*.whl")
    packages = {"the wheel": str(wheel), "the commit": f"git+{_ROOT.as_uri()}"}
    installers = {"pip": _with_pip, "uv": _with_uv}
    for python, package, installer in itertools.product(options.pythons, packages, installers):
        case = f"{python}, {package}, {installer}"
        with tempfile.TemporaryDirectory() as folder:
            programs = installers[installer](python, packages[package], engine, Path(folder))
            if fault := _fault_of(programs / "eagle3-gguf"):
                sys.exit(f"{case}: {fault}")
        print(f"{case}: generates", flush=True)


if __name__ == "__main__":
    main()
