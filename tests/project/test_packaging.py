"""An installed copy generates from outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from eagle3_gguf.kernels import backend
from scripts.check_wheel import faults_of
from tests.support.paths import ROOT
from tests.support.systems import LACKS_KERNELS

PROJECT = ("pyproject.toml", "setup.py", "README.md", "LICENSE", ".gitignore", "convert", "eagle3_gguf")


def run(*command, **options):
    done = subprocess.run([str(part) for part in command], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_copy_generates(smollm, tmp_path, route):
    project, site = tmp_path / "project", tmp_path / "site"
    project.mkdir()
    for name in PROJECT:
        copy = partial(shutil.copytree, ignore=shutil.ignore_patterns("*.so", "*.pyd"))
        (copy if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, project / name)
    if route == "wheel":
        # By way of the source release. Without unrolled loops it compiles many times faster.
        quickly = os.environ | {"CFLAGS": "'-DUNROLL(count)='"}
        run(sys.executable, "-m", "build", "--outdir", tmp_path, project, env=quickly)
        (package,) = tmp_path.glob("*.whl")
        if sys.platform == "linux":  # a Mac's may be tagged universal2
            assert list(faults_of(package)) == []
    else:
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
        for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "Test"]):
            run("git", *arguments, cwd=project)
        package = f"git+{project.as_uri()}"
    # One route stands in for a machine with no compiler.
    no_compiler = os.environ | {"CC": str(tmp_path / "absent-cc")}
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, package, env=no_compiler)
    project.rename(tmp_path / "gone")  # Windows would not delete git's read-only files

    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    script = "import eagle3_convert as c, eagle3_gguf.bench.prompts as p"
    script += "; print(c.__file__); print(p.BUNDLED_PROMPTS)"
    for name in ("index.html", "style.css", "main.js", "vendor/markdown-it.esm.min.mjs", "vendor/LICENSE"):
        script += f"; print(p.BUNDLED_PROMPTS.parents[1] / 'server/page/{name}')"
    for path in map(Path, run(sys.executable, "-c", script, **outside).splitlines()):
        assert path.is_file()
        assert path.is_relative_to(site)
    (program,) = site.glob("*/eagle3-gguf*")  # in bin or Scripts, and on Windows an .exe
    command = [program, "generate", "Count to ten.", "-n", "20", "--json"]
    command += ["-m", smollm.model_path, "--chain", "2"]
    done = subprocess.run(command, capture_output=True, text=True, **outside)
    assert json.loads(done.stdout)["stats"]["draft_n"] > 0
    warnings = [line for line in done.stderr.splitlines() if "kernels" in line]
    is_built = route == "wheel" and not LACKS_KERNELS
    assert ["were not compiled" in line for line in warnings] == ([] if is_built else [True])


def test_a_clone_that_hides_the_installed_kernels_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(backend, "LIBRARIES", tmp_path / "eagle3_gguf" / "kernels")
    with pytest.raises(backend.UnavailableError, match="and reinstall"):
        backend.open_backend_library()
    (tmp_path / "llama-only.cmake").touch()
    with pytest.raises(backend.UnavailableError, match="pip install -e"):
        backend.open_backend_library()
