"""Builds llama.cpp for this machine's card, checks and measures it, and writes one JSON file.

A run stops within its time limit. Repeat the same command while its exit status is 75, which also means that
a part has yet to arrive. The status is 0 once every step is done, and 1 if one has failed.
"""

import argparse
import json
import os
import shlex
import shutil
import signal
import sys
from importlib.resources import files
from pathlib import Path
from typing import Any

from . import cuda
from .steps import DONE, FAILED, UNFINISHED, Runner, Step

MANIFEST = "manifest.json"
_EXIT_STATUSES = {DONE: 0, FAILED: 1, UNFINISHED: 75}
_SERVER = "build/bin/llama-server"
_LOAD_KERNELS = "from eagle3_gguf.kernels.backend import open_backend_library as load; load()"


def _version_check(version: str) -> str:
    """Returns a program that fails unless it runs on the version of Python that the wheels are for."""
    remedy = f"The wheels are for Python {version}. Give scripts/gpu_bundle this version with --python: "
    return f"import sys; sys.version.startswith('{version}.') or sys.exit({remedy!r} + sys.version)"


def _build_commands(manifest: dict[str, Any], options: argparse.Namespace) -> list[list[str]]:
    """Returns the commands of the one build, whose shared libraries serve both Python and llama-server."""
    configure = ["cmake", "-S", "llama.cpp", "-B", "build", "-DBUILD_SHARED_LIBS=ON", *manifest["cmake"]]
    configure += ["-GNinja"] if shutil.which("ninja") else []
    configure += [] if options.cpu else cuda.cmake_options(options.work.resolve() / cuda.SPARE_HEADERS)
    return [
        [*configure, *shlex.split(options.cmake_args)],
        ["cmake", "--build", "build", "--target", "llama-server", "--parallel", str(options.jobs)],
    ]


def plan(manifest: dict[str, Any], options: argparse.Namespace) -> list[Step]:
    """Returns the steps. Their commands run in the working folder, where the archives are unpacked."""
    python, built = sys.executable, ["kernels"]
    # The bundle brings our kernels compiled, and they are compiled again only if they do not load.
    kernels = '"$0" -c "$1" || (cd project && "$0" setup.py build_ext --inplace --force && "$0" -c "$1")'
    bench = [python, "-m", "eagle3_gguf", "bench", "-m", manifest["model"], "--peer", _SERVER]
    bench += ["--json", "--no-memory", *shlex.split(options.bench_args)]

    def measurement(name: str, *command: str, needs: list[str] = built) -> Step:
        return Step(name, [command], needs=needs, is_measurement=True)

    gpu_flag = [] if options.cpu else ["--require-gpu"]
    return [
        *([] if options.cpu else [measurement("card", "nvidia-smi", needs=[])]),
        Step("python", [[python, "-c", _version_check(manifest["python"])]]),
        Step("code", parts=manifest["parts"]["code"]),
        Step("build", _build_commands(manifest, options), needs=["code"]),
        Step("kernels", [["sh", "-c", kernels, python, _LOAD_KERNELS]], needs=["python", "build"]),
        Step("model", parts=manifest["parts"]["model"]),
        measurement("doctor", python, "-m", "eagle3_gguf", "doctor", "--json"),
        measurement("device_check", python, "project/scripts/device_check.py", *gpu_flag),
        measurement("bench", *bench, "--no-tune-peer", "--ablate", needs=[*built, "model"]),
        measurement("bench_tuned", *bench, "--tune-peer", needs=[*built, "model"]),
        measurement(
            "draft_graph",
            *(python, "project/scripts/bench_draft_graph.py", "-m", manifest["model"], "-n", "32"),
            needs=[*built, "model"],
        ),
        measurement(
            "pass_costs",
            python,
            "project/scripts/bench_pass_costs.py",
            *gpu_flag,
            *shlex.split(options.pass_args),
        ),
    ]


def _environment(work: Path) -> dict[str, str]:
    return dict(os.environ) | {
        "PYTHONPATH": os.pathsep.join(
            str(work / each) for each in ("project", "project/convert", "packages")
        ),
        "PYTHONUNBUFFERED": "1",
        "LLAMA_CPP_LIB_PATH": str(work / "build/bin"),
        "EAGLE3_GGUF_CACHE": str(work / "cache"),
        "HF_HUB_OFFLINE": "1",
    }


def _parser(bundle: Path) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--output", type=Path, default=bundle / "result.json", help="default: result.json, beside the parts")
    add("--work", type=Path, default=bundle / "work", help="default: the folder work, beside the parts")
    add("--seconds", type=float, default=520, help="the time limit of a run (default: 520)")
    add("--jobs", type=int, default=os.cpu_count(), help="the compilers that run at once")
    add("--redo", action="append", default=[], metavar="STEP", help="run this step again")
    add("--cpu", action="store_true", help="rehearse without CUDA")
    add("--cmake-args", default="", metavar="ARGS", help="more arguments for CMake, as --cmake-args='-DA=B'")
    add("--bench-args", default="", metavar="ARGS", help="more arguments for `eagle3-gguf bench`")
    add("--pass-args", default="", metavar="ARGS", help="more arguments for scripts/bench_pass_costs.py")
    return parser


def main() -> None:
    bundle = Path(sys.argv[0]).resolve().parent
    parser = _parser(bundle)
    options = parser.parse_args()
    steps = plan(json.loads(files(__package__).joinpath(MANIFEST).read_bytes()), options)
    names, work = [step.name for step in steps], options.work.resolve()
    if unknown := [name for name in options.redo if name not in names]:
        parser.error(f"--redo names {unknown[0]}, which is not a step. Choose from: {', '.join(names)}.")
    for number in (signal.SIGINT, signal.SIGTERM):  # Unwinding also ends the command that is running.
        signal.signal(number, lambda caught, _: sys.exit(128 + caught))
    try:
        runner = Runner(steps, bundle, work, options.output, _environment(work))
        for name in options.redo:
            runner.reset(name)
        status = runner.run(options.seconds)
    except OSError as error:
        sys.exit(f"Cannot write {error.filename}: {error.strerror}. Check --work and --output.")
    for name, record in runner.records.items():
        print(
            f"{name:13}{record['status']:11}{record['seconds']:7.0f} s  {record.get('reason', '')}".rstrip()
        )
        if record["status"] == FAILED:
            print(*(f"    {line}\n" for line in record.get("log", [])[-8:]), sep="", end="")
    print(f"The report is {options.output}." + " Run the same command again." * (status == UNFINISHED))
    sys.exit(_EXIT_STATUSES[status])
