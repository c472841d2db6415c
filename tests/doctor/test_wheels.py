"""The makers' wheels are offered by commands that pip accepts. A folder stands in for their index."""

import os
import shlex
import subprocess
import sys
import zipfile

import pytest

from eagle3_gguf.doctor import gpus, wheels
from eagle3_gguf.doctor.gpus import SystemGpu
from eagle3_gguf.process.pin import PINNED_VERSION
from tests.support.paths import ROOT


@pytest.mark.parametrize(
    ("maker", "toolkit", "index"),
    [
        ("NVIDIA", "12.4", "cu124"),
        ("NVIDIA", "12.9", "cu125"),
        ("NVIDIA", "13.1", "cu130"),
        ("NVIDIA", "12.0", "vulkan"),
        ("NVIDIA", None, "vulkan"),
        ("AMD", "12.4", "vulkan"),
        ("Apple", None, "metal"),
    ],
)
def test_the_index_suits_the_gpu_and_the_toolkit(monkeypatch, maker, toolkit, index):
    lines = ["Copyright (c) 2005-2024", f"Cuda compilation tools, release {toolkit}, V{toolkit}.131"]
    monkeypatch.setattr(gpus, "_output_lines", lambda *_: lines if toolkit else [])
    assert wheels.index_for(SystemGpu(maker, "a card")) == index


def test_an_environment_without_pip_is_named_for_uv(monkeypatch):
    monkeypatch.setitem(sys.modules, "pip", None)
    monkeypatch.setattr(sys, "executable", "/my tools/python")
    assert wheels.wheel_command("cpu").startswith("uv pip install --python '/my tools/python' --force")


def publish(index, version):
    """Adds an empty wheel of llama-cpp-python to an index."""
    (folder := index / "llama-cpp-python").mkdir(parents=True)
    name = f"llama_cpp_python-{version}"
    with zipfile.ZipFile(folder / f"{name}-py3-none-any.whl", "w") as wheel:
        metadata = (
            f"Metadata-Version: 2.1\nName: llama-cpp-python\nVersion: {version}\nRequires-Dist: absent\n"
        )
        wheel.writestr(f"{name}.dist-info/METADATA", metadata)
        wheel.writestr(f"{name}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{name}.dist-info/RECORD", "")
    (folder / "index.html").write_text(f'<!DOCTYPE html><a href="{name}-py3-none-any.whl">{name}</a>')


@pytest.mark.parametrize(("published", "installed"), [(PINNED_VERSION, 1), ("0.3.1", 0)])
def test_the_readmes_command_installs_only_the_pinned_version(tmp_path, published, installed):
    command = wheels.wheel_command("cpu")
    assert command.replace("--force-reinstall ", "") in (ROOT / "README.md").read_text("utf-8")
    publish(tmp_path / "cpu", published)
    arguments = shlex.split(command.replace(wheels.INDEXES, tmp_path.as_uri()))
    arguments += ["--isolated", "--disable-pip-version-check", "--target", tmp_path / "site"]
    done = subprocess.run(
        [sys.executable, "-m", *arguments], env=os.environ | {"PIP_CONFIG_FILE": os.devnull}
    )
    assert (done.returncode, len(list(tmp_path.glob("site/*.dist-info")))) == (1 - installed, installed)
