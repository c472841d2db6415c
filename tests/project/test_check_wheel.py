"""scripts/check_wheel.py refuses a wheel that lacks a library."""

import subprocess
import sys
import zipfile

import pytest

from scripts import check_wheel

X86 = ["backend", "avx2", "avxvnni", "avx512", "avx512vnni"]
ARM = ["backend", "dotprod", "i8mm"]


def path_of(library, tag):
    return f"eagle3_gguf/kernels/_{library}{'.pyd' if 'win' in tag else '.abi3.so'}"


def wheel_of(folder, tag, libraries):
    with zipfile.ZipFile(path := folder / f"eagle3_gguf-1.0-{tag}.whl", "w") as archive:
        for name in libraries:
            archive.writestr(path_of(name, tag), "code")
    return path


@pytest.mark.parametrize(
    ("platform", "libraries"),
    [
        ("manylinux2014_x86_64.manylinux_2_28_x86_64", X86),
        ("manylinux_2_28_aarch64", ARM),
        ("macosx_11_0_arm64", ARM),
        ("win_amd64", X86),
    ],
)
def test_each_library_of_the_machine_is_needed(tmp_path, platform, libraries):
    def faults(held):
        return list(check_wheel.faults_of(wheel_of(tmp_path, f"cp310-abi3-{platform}", held)))

    assert faults(libraries) == []
    for lost in libraries:
        assert faults({*X86, *ARM} - {lost}) == [f"it lacks {path_of(lost, platform)}"]


@pytest.mark.parametrize(
    ("tag", "phrase"),
    [("cp311-cp311-linux_x86_64", "not abi3"), ("cp310-abi3-linux_riscv64", "no kernels for linux_riscv64")],
)
def test_other_tags_are_refused(tmp_path, tag, phrase):
    (fault,) = check_wheel.faults_of(wheel_of(tmp_path, tag, X86))
    assert phrase in fault


def test_one_bad_wheel_fails_the_command_which_needs_no_packages(tmp_path):
    def run(*wheels):
        command = [sys.executable, "-S", check_wheel.__file__, *wheels]
        return subprocess.run(command, capture_output=True, text=True)

    whole = wheel_of(tmp_path, "cp310-abi3-linux_x86_64", X86)
    lacking = wheel_of(tmp_path, "cp310-abi3-linux_aarch64", ARM[:-1])
    assert run(whole).returncode == 0
    done = run(whole, lacking)
    assert (done.returncode, done.stderr) == (
        1,
        f"{lacking.name}: it lacks eagle3_gguf/kernels/_i8mm.abi3.so\n",
    )
