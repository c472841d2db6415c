"""A trained drafter is filed under its target's weights, wherever the target's file goes."""

import os
import shutil

import pytest

from eagle3_convert.readers.gguf_rows import GgufRows
from eagle3_gguf import Eagle3Error
from eagle3_gguf.models.trained import keep_trained_drafter, trained_drafter
from tests.support.gguf_files import edit_gguf, read_gguf


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("EAGLE3_GGUF_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_it_follows_a_target_that_is_copied_moved_or_touched(tiny, tmp_path):
    assert trained_drafter(tiny.target) is None
    kept = keep_trained_drafter(tiny.target, drafter := shutil.copy(tiny.good, tmp_path / "drafter.gguf"))
    drafter.unlink()
    assert kept.read_bytes() == tiny.good.read_bytes()
    copy = shutil.copy(tiny.target, tmp_path / "copy.gguf")
    assert trained_drafter(copy) == kept
    os.utime(moved := copy.rename(tmp_path / "moved.gguf"), (1, 1))
    assert trained_drafter(moved) == kept
    kept.unlink()
    assert trained_drafter(moved) is None


def test_a_fine_tune_in_the_same_place_with_the_same_size_and_time_does_not_get_it(tiny, tmp_path):
    name = "blk.5.attn_v.weight"
    weights = read_gguf(tiny.target)[1][name].data
    target = edit_gguf(tiny.target, tmp_path / "target.gguf", None, {name: weights * 1})
    before = target.stat()
    tuned = edit_gguf(tiny.target, tmp_path / "tuned.gguf", None, {name: weights * 1.01})
    keep_trained_drafter(target, tiny.good)
    assert trained_drafter(tuned) is None
    os.utime(tuned.replace(target), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert target.stat().st_size == before.st_size
    assert trained_drafter(target) is None


def test_the_weights_are_hashed_once_and_only_if_some_drafter_is_kept(tiny, cache, monkeypatch):
    hashed, identity = [], GgufRows.identity
    monkeypatch.setattr(GgufRows, "identity", lambda rows: (hashed.append(rows), identity(rows))[1])
    assert (trained_drafter(tiny.target), hashed, cache.exists()) == (None, [], False)
    kept = keep_trained_drafter(tiny.target, tiny.good)
    assert (trained_drafter(tiny.target), len(hashed)) == (kept, 1)
    (saved,) = (cache / "trained" / "targets").iterdir()
    saved.write_text("damaged")
    assert (trained_drafter(tiny.target), len(hashed)) == (kept, 2)


def test_a_cache_folder_that_cannot_be_made(tiny, cache):
    cache.write_text("a file")
    assert trained_drafter(tiny.target) is None
    with pytest.raises(Eagle3Error, match="Set EAGLE3_GGUF_CACHE"):
        keep_trained_drafter(tiny.target, tiny.good)
