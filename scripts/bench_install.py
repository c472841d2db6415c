"""Times the compiling that the README's install does, with no cache, and prints a table."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

from markdown_table import print_header, print_row

_CHECKOUT = Path(__file__).parents[1]


def minutes_to_build(requirement: object, folder: str) -> float:
    environment = {key: value for key, value in os.environ.items() if key != "CMAKE_ARGS"}
    environment["CMAKE_TOOLCHAIN_FILE"] = str(_CHECKOUT / "llama-only.cmake")
    command = ["pip", "wheel", "--no-cache-dir", "--no-deps", "--wheel-dir", folder, str(requirement)]
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", *command], env=environment, stdout=sys.stderr, check=True)
    return (time.perf_counter() - started) / 60


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print_header("Part", "Minutes")
    with tempfile.TemporaryDirectory() as folder:
        # A clone has none of the objects that an earlier build left in the checkout.
        subprocess.run(["git", "clone", "--quiet", _CHECKOUT, clone := Path(folder, "clone")], check=True)
        parts = {"llama.cpp": f"llama-cpp-python=={version('llama-cpp-python')}", "Our kernels": clone}
        for name, requirement in parts.items():
            print_row(name, f"{minutes_to_build(requirement, folder):.1f}")


if __name__ == "__main__":
    main()
