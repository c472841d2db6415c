"""`convert` prints commands that run, and leaves nothing behind if it is interrupted."""

import os
import shlex
import shutil
import signal
import subprocess
import time

import pytest

from tests.support import tiny_models
from tests.support.commands import COMMAND, run_cli
from tests.support.gguf_files import read_gguf
from tests.support.systems import sends_signals


def test_the_commands_that_convert_prints_run(tiny, tmp_path):
    folder = shutil.copytree(tiny.good_folder, tmp_path / "it's $a drafter")
    target = tiny_models.target(max_position_embeddings=128).save(tmp_path / "target")
    done = run_cli("convert", folder, "--target", target, cwd=tmp_path)
    ours, conversion, server = (
        shlex.split(line) for line in done.stdout.splitlines() if line.startswith("  ")
    )
    assert "acceptance length" in run_cli(*ours[1:], cwd=tmp_path).stderr
    assert run_cli(*conversion[1:], cwd=tmp_path).returncode == 0
    assert server[:2] + server[3:4] + server[5:] == [
        "llama-server",
        "-m",
        "-md",
        "--spec-type",
        "draft-eagle3",
    ]
    assert [read_gguf(tmp_path / server[at])[0]["general.architecture"] for at in (2, 4)] == [
        "llama",
        "eagle3",
    ]


@sends_signals
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_an_interrupted_conversion_leaves_nothing(tmp_path, name):
    number = signal.Signals[name]
    source = tiny_models.target(intermediate_size=16384).save(tmp_path / "target")
    (output := tmp_path / "out").mkdir()
    with subprocess.Popen(
        [*COMMAND, "convert", f"{source}:Q4_K_M", "-o", output], stderr=subprocess.PIPE
    ) as process:
        while not any(output.iterdir()) and process.poll() is None:
            time.sleep(0.002)
        process.send_signal(number)
        assert b"Traceback" not in process.communicate(timeout=60)[1]
    assert (process.returncode, os.listdir(output)) == (128 + number, [])
