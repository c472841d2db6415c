"""The partial files of killed processes are swept, and those of live ones are not."""

import os
import subprocess
import sys
import time

from eagle3_convert.files.outputs import atomic_output, sweep_partial_files

WRITER = """
import pathlib, sys
from eagle3_convert.files.outputs import atomic_output
with atomic_output(pathlib.Path(sys.argv[1])) as partial:
    partial.write_bytes(b"half")
    print(flush=True)
    input()
"""


def write(path):
    with atomic_output(path) as partial:
        partial.write_bytes(b"whole")


def test_the_next_write_sweeps_a_killed_writers_file_and_not_a_live_ones(tmp_path):
    command = [sys.executable, "-c", WRITER, tmp_path / "theirs"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        write(tmp_path / "ours")
        assert len(list(tmp_path.glob(".*.partial"))) == 1
        writer.kill()
    write(tmp_path / "ours")
    assert os.listdir(tmp_path) == ["ours"]


def test_a_file_whose_writer_is_unknown_goes_after_a_day(tmp_path):
    kept = [".eagle3-00000000-999999999-ab.partial", ".eagle3-0123456789ab.partial"]
    for name in kept:
        (tmp_path / name).touch()
    for name in (".eagle3-00000000-1-cd.partial", ".eagle3-ba9876543210.partial", "users.partial"):
        (tmp_path / name).touch()
        os.utime(tmp_path / name, (time.time() - 25 * 3600,) * 2)
    sweep_partial_files(tmp_path)
    assert sorted(os.listdir(tmp_path)) == [*kept, "users.partial"]
