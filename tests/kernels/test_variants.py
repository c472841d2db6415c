"""The kernels give the same bits under the sanitisers and on emulated instruction sets."""

import os
import platform
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from eagle3_gguf.kernels.backend import LIBRARIES, TYPES
from eagle3_gguf.kernels.selection import variants
from eagle3_gguf.kernels.variants import COMMON_FLAGS, KERNEL_SOURCES, MINGW_FLAGS, VARIANTS, source_stamp
from tests.support.kernel_cases import Attention, Product
from tests.support.paths import ROOT
from tests.support.systems import require_kernels

require_kernels()

SOURCES, NATIVE = LIBRARIES / "src", Path(__file__).parent / "native"
UNSUPPORTED_CPU = 3
MINGW = "x86_64-w64-mingw32-gcc"
NO_UNROLLING = ("-O1", "-DUNROLL(count)=")  # compiles many times faster

on_x86 = pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64"),
    reason="emulates other machines with qemu-user, on x86-64 Linux",
)


def need(*tools):
    for tool in tools:
        if not (shutil.which(tool) or os.path.exists(tool)):
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{tool} is not installed; see .ci/run")


def compile_c(compiler, *arguments):
    done = subprocess.run([compiler, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


def build(folder, compiler, kernel_flags, flags=()):
    """Compiles the harness. As in the package, only the kernels get the instruction set's flags."""
    options = [*COMMON_FLAGS, *flags, "-Wall", "-Wextra", "-Werror", "-Wno-psabi", f"-I{SOURCES}"]
    objects = {SOURCES / name: folder / f"{name}.o" for name in KERNEL_SOURCES}
    with ThreadPoolExecutor() as pool:
        list(
            pool.map(
                lambda c: compile_c(compiler, *options, *kernel_flags, "-c", c, "-o", objects[c]), objects
            )
        )
    plain = [NATIVE / "harness.c", *(SOURCES / name for name in ("cpu.c", "memory.c", "team.c"))]
    compile_c(compiler, *options, *plain, *objects.values(), "-lm", "-pthread", "-o", folder / "harness")
    return folder / "harness"


@pytest.fixture(scope="module")
def cases():
    """Gives the harness's input, and the output of this machine's kernels for it."""
    kernels = next(iter(variants().values()))
    chosen = [Product.random(kind, seed) for kind in TYPES for seed in (*range(18), 34, 69)]
    chosen += [Product.random(kind, seed, matrices=5) for kind in TYPES for seed in (0, 7, 10)]
    chosen += [replace(Product.random(kind, seed), packed=False) for kind in TYPES for seed in (1, 10)]
    chosen += [Attention.random(seed) for seed in range(25)]
    outputs = [case.run(kernels) for case in chosen]
    for case, output in zip(chosen, outputs, strict=True):
        case.check(output)
    return b"".join(case.encode(threads=1 + number % 3) for number, case in enumerate(chosen)), outputs


def assert_same_bits(cases, *command):
    data, outputs = cases
    done = subprocess.run([str(part) for part in command], input=data, capture_output=True)
    assert (done.returncode, done.stderr.decode()[:3000]) == (0, "")
    ends = np.cumsum([output.size for output in outputs])
    results = np.split(np.frombuffer(done.stdout, np.float32), ends[:-1])
    assert [
        n
        for n, pair in enumerate(zip(results, outputs, strict=True))
        if not np.array_equal(pair[0], pair[1].ravel())
    ] == []


def flags_of(name):
    return next(machine[name] for machine in VARIANTS.values() if name in machine)


def exit_status(*command):
    return subprocess.run([str(part) for part in command], input=b"", capture_output=True).returncode


@pytest.mark.slow
def test_the_team_has_no_data_race(cases, tmp_path):
    need("cc")
    name = next(iter(variants()))
    harness = build(tmp_path, "cc", flags_of(name), ["-fsanitize=thread", *NO_UNROLLING])
    # The sanitiser cannot start where addresses are randomised widely.
    assert_same_bits(cases, *(["setarch", "-R"] if platform.system() == "Linux" else []), harness, name)


@pytest.mark.slow
@pytest.mark.parametrize("name", variants())
def test_under_the_address_and_undefined_behaviour_sanitisers(cases, tmp_path, name):
    need("cc")
    sanitise = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", *NO_UNROLLING]
    assert_same_bits(cases, build(tmp_path, "cc", flags_of(name), sanitise), name)


@on_x86
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "runs_on", "steps_aside_on"),
    [("dotprod", "cortex-a76", "cortex-a72"), ("i8mm", "max", "cortex-a76")],
)
def test_arm_under_qemu(cases, tmp_path, name, runs_on, steps_aside_on):
    need("aarch64-linux-gnu-gcc", "qemu-aarch64")
    harness = build(tmp_path, "aarch64-linux-gnu-gcc", VARIANTS["aarch64"][name], ["-static"])
    assert_same_bits(cases, "qemu-aarch64", "-cpu", runs_on, harness, name)
    for cpu in ("cortex-a72", steps_aside_on):
        assert exit_status("qemu-aarch64", "-cpu", cpu, harness, name) == UNSUPPORTED_CPU


@on_x86
@pytest.mark.slow
@pytest.mark.parametrize("name", ["avxvnni", "avx512", "avx512vnni"])
def test_wider_x86_instructions_emulated(cases, tmp_path, name):
    need("cc", "/usr/include/simde/x86/avx512.h", "qemu-x86_64")
    defines = [flag for flag in VARIANTS["x86_64"][name] if flag.startswith("-D")]
    flags = [*VARIANTS["x86_64"]["avx2"], *defines, "-include", NATIVE / "emulated.h"]
    harness = build(tmp_path, "cc", flags, NO_UNROLLING)
    assert_same_bits(cases, harness)
    assert exit_status("qemu-x86_64", "-cpu", "Haswell", harness, name) == UNSUPPORTED_CPU
    assert exit_status("qemu-x86_64", "-cpu", "Haswell", harness, "avx2") == 0
    assert exit_status("qemu-x86_64", "-cpu", "IvyBridge", harness, "avx2") == UNSUPPORTED_CPU


@pytest.fixture(scope="module")
def wine(tmp_path_factory):
    """Gives the command that runs a Windows program, in a Windows installation of its own."""
    need(MINGW, "wine")
    settings = ["env", f"WINEPREFIX={tmp_path_factory.mktemp('wine')}", "WINEDEBUG=-all"]
    subprocess.run([*settings, "wine", "wineboot"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    yield [*settings, "wine"]
    subprocess.run([*settings, "wineserver", "--kill"])


@on_x86
@pytest.mark.slow
def test_windows_under_wine(cases, tmp_path, wine):
    name = next(iter(variants()))
    harness = build(tmp_path, MINGW, flags_of(name), MINGW_FLAGS)
    assert_same_bits(cases, *wine, harness.with_suffix(".exe"), name)


# This runs setup.py as if on Windows, for the backend and one instruction set.
BUILD_AS_ON_WINDOWS = """
import platform, runpy, setuptools
platform.system, platform.machine = lambda: "Windows", lambda: "AMD64"
setup = setuptools.setup
setuptools.setup = lambda ext_modules, **options: setup(ext_modules=ext_modules[:2], **options)
runpy.run_path("setup.py")
"""


@on_x86
@pytest.mark.slow
def test_the_libraries_that_are_built_for_windows_load_under_wine(tmp_path, wine):
    command = [sys.executable, "-c", BUILD_AS_ON_WINDOWS, "build_ext", "--build-lib", tmp_path]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"CC": MINGW}, check=True)
    compile_c(MINGW, NATIVE / "load.c", "-o", tmp_path / "load.exe")
    for name in ("_backend", "_avx2"):
        (built,) = tmp_path.rglob(f"{name}.*")
        listing = subprocess.check_output(["nm", "-D", "--defined-only", LIBRARIES / built.name], text=True)
        exported = re.findall(r"\be3_\w+", listing)
        assert len(exported) > 2
        done = subprocess.run([*wine, tmp_path / "load.exe", built, *exported], capture_output=True)
        assert (done.returncode, done.stdout.split()) == (0, [b"%d" % source_stamp(SOURCES)])
    assert exit_status(*wine, tmp_path / "load.exe", built, "e3_absent") == 2


def layout_assertions(header):
    """Returns C that compiles only if each size, offset and constant of `header` is ggml's."""
    text = re.sub(r"//.*", "", header)
    lines = [
        f'_Static_assert((int)GG_{name} == (int)GGML_{name}, "");' for name in re.findall(r"GG_(\w+) =", text)
    ]
    for name, body in re.findall(r"struct gg_(\w+) \{(.*?)\};", text, re.DOTALL):
        fields = [re.search(r"\(\*(\w+)\)|(\w+)(\[\w+\])?$", field.strip()) for field in body.split(";")[:-1]]
        fields = [match[1] or match[2] for match in fields]
        if name == "functions":
            # With its structs renamed to ggml's, each pointer must have the type of the function.
            lines.append("struct renamed {" + body.replace("gg_", "ggml_") + "};")
            lines += [
                f"void take_{field}(struct renamed *r) {{ r->{field} = ggml_{field}; }}" for field in fields
            ]
            continue
        ours, theirs = f"struct gg_{name}", f"struct ggml_{name}"
        lines.append(f'_Static_assert(sizeof({ours}) == sizeof({theirs}), "{name}");')
        lines += [
            f"_Static_assert(offsetof({ours}, {field}) == offsetof({theirs}, {field}) && "
            f'sizeof((({ours} *)0)->{field}) == sizeof((({theirs} *)0)->{field}), "{name}.{field}");'
            for field in fields
            if not field.startswith("unused")
        ]
    includes = [f'#include "{name}.h"' for name in ("ggml-backend-impl", "ggml-impl", "ggml-cpu")]
    return "\n".join([*includes, header.replace("#pragma once", ""), *lines])


def test_our_declarations_match_the_pinned_headers(llama_sources, tmp_path):
    need("cc")

    def check(header):
        (tmp_path / "layout.c").write_text(layout_assertions(header))
        includes = [f"-I{llama_sources}/ggml/{folder}" for folder in ("include", "src")]
        compile_c(
            "cc", "-fsyntax-only", "-Werror=incompatible-pointer-types", *includes, tmp_path / "layout.c"
        )

    header = (SOURCES / "ggml_abi.h").read_text()
    assert layout_assertions(header).count("_Static_assert") > 100
    check(header)
    for right, wrong in (
        ("unused_2[8]", "unused_2[7]"),
        ("CUSTOM = 93", "CUSTOM = 92"),
        ("void *, size_t);\n    const", "void *);\n    const"),
    ):
        with pytest.raises(AssertionError, match="error"):
            check(header.replace(right, wrong))


def test_the_libraries_link_neither_ggml_nor_openmp():
    need("nm")
    for library in LIBRARIES.glob("_*.so"):
        wanted = subprocess.check_output(["nm", "-u", library], text=True)
        assert wanted
        assert not re.search("ggml|omp_|GOMP|kmp|Py", wanted)
