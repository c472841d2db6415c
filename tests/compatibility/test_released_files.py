"""Files that a release wrote still open whole, and an interrupted training run still resumes."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from eagle3_convert.gguf_rows import GgufRows
from eagle3_convert.packing import Pack

from eagle3_convert import convert_drafter
from tests.compatibility import released_files
from tests.compatibility.released_interface import RELEASES


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request):
    return request.param


@pytest.fixture
def recorded(release):
    return json.loads((release / "recorded.json").read_text())


@pytest.fixture
def data(release, tmp_path, monkeypatch):
    """Returns the folder of shards and the unfinished fit, in a cache as the release left it."""
    monkeypatch.setenv("EAGLE3_GGUF_CACHE", str(tmp_path / "cache"))
    (folder,) = shutil.copytree(release / "training", tmp_path / "cache" / "training").iterdir()
    return folder


def shards_in(folder):
    return {path.name: path.read_bytes() for path in folder.glob("shard-*")}


def assert_same_gguf(path, released, tolerance, unlike=()):
    """Today's file may have more metadata. `tolerance` is relative to each tensor's norm."""
    (fields, tensors), (old_fields, old_tensors) = map(released_files.read_gguf, (path, released))
    kept = old_fields.keys() - set(unlike)
    assert {key: fields.get(key) for key in kept} == {key: old_fields[key] for key in kept}
    assert tensors.keys() == old_tensors.keys()
    for name, (old_type, old) in old_tensors.items():
        new_type, new = tensors[name]
        assert (new_type, new.shape) == (old_type, old.shape), name
        allowed = 0 if old.dtype.kind == "i" else tolerance * np.linalg.norm(old)
        assert np.linalg.norm(new - old) <= allowed, name


@pytest.mark.parametrize("name", ["eagle3.gguf", "dspark.gguf", "unpacked.gguf"])
def test_a_released_drafter_drafts_as_it_did(release, recorded, name):
    answer = released_files.generate(release, release / name, recorded["prompt"])
    assert answer["tokens"] == recorded["answers"][name]["tokens"]
    # Another processor may round a close draft the other way.
    assert answer["accepted"] >= recorded["answers"][name]["accepted"] - 2 > 5


def test_a_released_pack_unpacks_to_the_same_drafter(release, tmp_path):
    pack, target = Pack(release / "drafter.eagle3-pack"), GgufRows(release / "target.gguf")
    assert pack.is_for(target)
    pack.unpack(target, tmp_path / "unpacked.gguf")
    # Another BLAS may round a few of the rebuilt tables' 4-bit codes the other way.
    assert_same_gguf(tmp_path / "unpacked.gguf", release / "unpacked.gguf", tolerance=0.01)


def test_a_released_checkpoint_converts_to_the_same_drafter(release, tmp_path):
    convert_drafter(release / "checkpoint", release / "target.gguf", tmp_path / "eagle3.gguf", "q8_0")
    assert_same_gguf(tmp_path / "eagle3.gguf", release / "eagle3.gguf", tolerance=0, unlike=["general.name"])


def test_released_shards_hold_the_same_samples(data, recorded):
    assert released_files.samples_in(data) == recorded["samples"]


def resume_by_call(release, output):
    released_files.train_on(release, output)


def resume_by_command(release, output):
    command = [sys.executable, "-m", "eagle3_gguf", "train", "-m", release / "target.gguf", "-o", output]
    command += ["--prompts", release / "prompts.jsonl", *released_files.TRAIN_FLAGS]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("resume", [resume_by_call, resume_by_command])
def test_a_released_fit_is_found_resumed_and_finished(release, recorded, data, tmp_path, resume):
    shards, earlier, expected = shards_in(data), recorded["interrupted"]["checks"], recorded["resumed"]
    resume(release, tmp_path / "out")
    summary = json.loads((tmp_path / "out" / "training.json").read_text())
    assert list(data.parent.iterdir()) == [data]
    assert shards_in(data) == shards
    assert summary["run"] == expected["run"]
    assert not list(data.glob("fit-*"))
    # These checks hold readings of the clock, which a fit that started afresh could not repeat.
    assert 0 < len(earlier) < len(summary["checks"])
    assert summary["checks"][: len(earlier)] == earlier
    assert summary["checks"][-1]["answer_tokens"] == expected["checks"][-1]["answer_tokens"]
    (drafter,) = (tmp_path / "out").glob("*.gguf")
    answer = released_files.generate(release, drafter, recorded["prompt"])
    assert answer["tokens"] == recorded["answers"]["eagle3.gguf"]["tokens"]


def test_adapting_a_released_drafter_reuses_the_shards_and_keeps_its_key(release, recorded, data, tmp_path):
    shards = shards_in(data)
    trained = released_files.train_on(
        release, tmp_path / "out", init=release / "eagle3.gguf", vocabulary=None, epochs=1.0
    )
    assert trained.data == data
    assert shards_in(data) == shards  # Every prompt was recognised as answered.
    assert json.loads((tmp_path / "out" / "training.json").read_text())["run"] == recorded["adapted_run"]


def test_a_run_without_prompts_keeps_its_folder(release, recorded, data):
    trained = released_files.train_on(release, None, with_prompts=False, collect_minutes=0, fit_minutes=0)
    assert trained.data == data.with_name(recorded["folder_without_prompts"])


def test_cached_conversions_are_found_under_their_released_names(release, recorded, tmp_path):
    shutil.copy(release / "target-config.json", tmp_path / "config.json")
    released_files.add_to_hub_cache(tmp_path, "tiny", [tmp_path / "config.json"])
    released_files.add_to_hub_cache(tmp_path, "tiny-GGUF", [release / "target.gguf"])
    released_files.add_to_hub_cache(tmp_path, "tiny-eagle3", (release / "checkpoint").iterdir())
    (tmp_path / "cache").mkdir()
    for name, file in zip(recorded["cached_conversions"], ("eagle3.gguf", "target.gguf"), strict=True):
        shutil.copy(release / file, tmp_path / "cache" / name)
    assert released_files.cached_conversions(tmp_path) == recorded["cached_conversions"]
