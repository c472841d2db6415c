"""A setting that we do not know is named, and a variant is not called incomplete."""

import pytest
import torch

from eagle3_convert import Eagle3Error
from eagle3_convert.drafters.unknown_keys import OWN_SECTIONS, unknown_key_warnings
from eagle3_convert.readers.config import CheckpointConfig
from tests.support import tiny_blocks
from tests.support.block_drafters import converted


def warnings_of(values, known=()):
    return unknown_key_warnings(CheckpointConfig(values, "config.json"), known)


@pytest.mark.parametrize("section", OWN_SECTIONS)
def test_only_keys_that_are_set_and_unknown_are_named(section):
    own = {"gate_scale": 0.5, "is_folded": False, "unset": None, "hidden_size": 8, "ours": 1}
    (warning,) = warnings_of({section: own, "from_the_target": 1}, ["ours"])
    assert section in warning
    assert ': "gate_scale": 0.5, "is_folded": false. ' in warning
    assert warnings_of({section: own}, ["ours", "gate_scale", "is_folded"]) == []


def test_a_warning_stays_short_and_printable():
    (warning,) = warnings_of({"eagle_config": {f"\x1b{n}": "x" * 9999 for n in range(500)}})
    assert len(warning) < 1500
    assert warning.isprintable()
    assert "and 488 more" in warning


def test_unexpected_tensors_are_called_a_variant_and_missing_ones_incomplete(tiny, tmp_path):
    checkpoint = tiny_blocks.dflash(tiny.model)
    checkpoint.tensors = {name: each for name, each in checkpoint.tensors.items() if "layers.1." not in name}
    with pytest.raises(Eagle3Error, match="Use a complete checkpoint"):
        converted(checkpoint, tiny.target, tmp_path)
    checkpoint.tensors["prefix_gru.weight"] = torch.ones(4)
    with pytest.raises(Eagle3Error, match=r"variant that is not supported.*prefix_gru") as caught:
        converted(checkpoint, tiny.target, tmp_path)
    assert "complete" not in str(caught.value)
