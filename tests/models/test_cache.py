"""The cache mends itself: damaged files are made again, and killed runs leave nothing for good."""

import os
import subprocess
import sys
import threading
import time

import pytest

from eagle3_convert.readers.sources import locate
from eagle3_gguf.loading.sources import ModelSources
from tests.support.stores import write

DAMAGE = {
    "cut in its weights": lambda data: data[:-100],
    "cut in its header": lambda data: data[:100],
    "empty": lambda data: b"",
    "zeroed": lambda data: bytes(len(data)),
}


def files_of(model, draft="none"):
    sources = ModelSources.locate(model, draft, no_draft=False)
    return [path for path in (sources.target_file(), sources.drafter_file()) if path]


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_conversion_is_rebuilt_even_offline(here, damage, caplog):
    whole = {path: path.read_bytes() for path in files_of("org/target", "org/drafter")}
    for path, data in whole.items():
        path.write_bytes(DAMAGE[damage](data))
        os.utime(path, (1, 1))
    here.go_offline()
    assert {path: path.read_bytes() for path in files_of("org/target", "org/drafter")} == whole
    assert caplog.text.count("is damaged, so it is made again") == 2


def test_a_whole_conversion_is_kept_whatever_became_of_its_record(here, tiny):
    (path,) = files_of(tiny.folder)
    os.utime(path, (1, 1))
    (record,) = (here.cache / "records" / "conversions").iterdir()
    for broken in (b"{", b'{"kind": 3}'):
        record.write_bytes(broken)
        assert files_of(tiny.folder)[0].stat().st_mtime == 1


def test_a_truncated_download_is_fetched_again(here, versions):
    (path,) = files_of("org/t-GGUF")
    os.truncate(path, 5000)
    assert files_of("org/t-GGUF")[0].read_bytes() == versions[0]


# It is killed as soon as the conversion has been written, and before it is moved into place.
KILLED_WHILE_CONVERTING = """
import os, sys
from eagle3_gguf.loading.sources import ModelSources
os.fsync = lambda _: os._exit(9)
ModelSources.locate(sys.argv[1], None, no_draft=True).target_file()
"""


def test_the_next_run_of_any_model_sweeps_up_after_a_killed_conversion(here, tiny):
    assert subprocess.run([sys.executable, "-c", KILLED_WHILE_CONVERTING, tiny.folder]).returncode == 9
    assert [path.suffix for path in here.cache.iterdir()] == [".partial"]
    files_of(tiny.target)
    assert not list(here.cache.iterdir())


def test_a_killed_download_is_swept_but_not_a_live_one_or_another_programs(here):
    here.cut.add("t-Q4_K_M.gguf")
    here.stall = threading.Event()
    blobs = here.env["HF_HUB_CACHE"] / "models--org--t-GGUF" / "blobs"
    script = "from eagle3_convert.readers.sources import locate; locate('org/t-GGUF').fetch()"
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.DEVNULL) as download:
        while not (ours := list(blobs.glob("*.incomplete"))):
            assert download.poll() is None
            time.sleep(0.02)
        theirs = write(blobs / f"{'0' * 64}.01234567.incomplete", b"half")
        locate("org/target")
        is_kept = ours[0].exists()
        download.kill()
    here.stall.set()
    assert is_kept
    locate("org/target")
    assert list(blobs.iterdir()) == [theirs]
