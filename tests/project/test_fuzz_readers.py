"""A short run of scripts/fuzz_readers.py finds no damaged drafter that does harm."""

import json
import subprocess
import sys

import pytest

from scripts import fuzz_readers


@pytest.mark.parametrize(("drafter", "count"), [("eagle3", 300), ("dspark", 100), ("deepseek", 60)])
def test_damaged_drafters_work_or_are_refused_and_never_abort(drafter, count):
    done = subprocess.run(
        [sys.executable, fuzz_readers.__file__, "--drafter", drafter, "--count", str(count)],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-20:] + done.stderr
    assert min(json.loads(done.stdout.splitlines()[-1]).values()) > count / 3
