"""Fails unless each wheel is abi3 and holds every library of its machine.

The build leaves out whatever fails to compile and still succeeds, so nothing else would notice.
"""

import argparse
import runpy
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path

# The table is run rather than imported, since importing the package needs its dependencies.
_TABLE = runpy.run_path(str(Path(__file__).parents[1] / "eagle3_gguf/kernels/variants.py"))


def faults_of(wheel: Path) -> Iterator[str]:
    *_, abi, platform = wheel.stem.split("-")
    machine = "x86_64" if platform.endswith("x86_64") else platform.rpartition("_")[2]
    if abi != "abi3":
        yield f"its ABI is {abi}, not abi3"
    if not (variants := _TABLE["variants_for"](machine)):
        yield f"there are no kernels for {platform}"
    with zipfile.ZipFile(wheel) as archive:
        held = archive.namelist()
    suffix = ".pyd" if platform.startswith("win") else ".abi3.so"
    for name in ("backend", *variants):
        if (library := f"eagle3_gguf/kernels/_{name}{suffix}") not in held:
            yield f"it lacks {library}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("wheels", nargs="+", type=Path)
    wheels = parser.parse_args().wheels
    if faults := [f"{wheel.name}: {fault}" for wheel in wheels for fault in faults_of(wheel)]:
        sys.exit("\n".join(faults))
    print(f"Complete: {', '.join(wheel.name for wheel in wheels)}")


if __name__ == "__main__":
    main()
