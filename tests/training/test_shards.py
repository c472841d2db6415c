"""Shards of the first format open, and newer or damaged ones are refused."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from eagle3_gguf import Eagle3Error
from eagle3_gguf.training.shards import Origin, ShardFolder, open_shards


def first_version_shard(folder, version="1"):
    """Spells out the first format, so that any change to it fails here."""
    arrays = {
        "tokens": np.array([5, 6, 7], np.int32),
        "codes": np.full((3, 64), 3, np.int8),
        "scales": np.array([[0.5, 2]] * 3, np.float16),
        "labels": np.full((3, 24), 9, np.int32),
        "probabilities": np.eye(3, 24, dtype=np.float16),
        **{
            name: np.array(each)
            for name, each in (("lengths", [1, 2]), ("prompt_lengths", [1, 1]), ("keys", [8, 4]))
        },
    }
    origin = json.dumps({"identity": "abc", "name": "model", "taps": [2]})
    stated = {"format": "eagle3-gguf shard", "version": version, "origin": origin, "seconds": "1.5"}
    save_file(arrays, path := folder / "shard-00000-aaaaaa.safetensors", stated)
    return path


def test_the_first_format_opens_and_newer_or_damaged_shards_are_refused(tmp_path):
    path = first_version_shard(tmp_path)
    data = ShardFolder(tmp_path, Origin("abc", "any", [2]))
    sample = data.shards[0].read(1)
    assert (data.tokens, data.seconds, sample.key, sample.record.tokens.tolist()) == (3, 1.5, 4, [6, 7])
    assert sample.record.features()[0].tolist() == [1.5] * 32 + [6] * 32
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(Eagle3Error, match=r"not a readable shard.*Delete it"):
        open_shards(tmp_path)
    first_version_shard(tmp_path, version="2")
    with pytest.raises(Eagle3Error, match=r"version 2.*Update"):
        open_shards(tmp_path)
