"""A short run of scripts/fuzz_readers.py finds no damaged drafter that does harm."""

import json
import subprocess
import sys

import pytest

from scripts import fuzz_readers


@pytest.mark.parametrize(
    ("drafter", "storage", "count"),
    [
        ("eagle3", "safetensors", 300),
        ("dspark", "safetensors", 100),
        ("deepseek", "safetensors", 60),
        ("eagle3", "bin", 40),
        ("dspark", "legacy-bin", 100),
        ("eagle3", "exl3", 200),
        ("deepseek", "exl3", 60),
    ],
)
@pytest.mark.slow
def test_damaged_drafters_work_or_are_refused_and_never_abort(drafter, storage, count):
    done = subprocess.run(
        [
            sys.executable,
            fuzz_readers.__file__,
            "--drafter",
            drafter,
            "--storage",
            storage,
            f"--count={count}",
        ],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-20:] + done.stderr
    assert min(json.loads(done.stdout.splitlines()[-1]).values()) > count / 3
