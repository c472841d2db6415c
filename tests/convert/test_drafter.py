"""The converter writes the same EAGLE-3 drafter from each kind of input."""

import json

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as TensorType
from safetensors.numpy import save_file
from safetensors.torch import save_file as save_torch

from eagle3_convert import convert_drafter
from eagle3_convert.writers import writer
from tests.support import tiny_models
from tests.support.gguf_files import arithmetic_of, read_gguf


def convert(folder, target, outtype="f32"):
    convert_drafter(folder, target, output := folder.with_suffix(".gguf"), outtype)
    return output


def test_metadata_and_absolute_ids(tiny, checkpoint):
    fields, tensors = read_gguf(tiny.random)
    assert fields["general.architecture"] == "eagle3"
    assert fields["eagle3.target_layers"] == fields["eagle3.extract_layers"] == [2, 4, 5]
    assert fields["eagle3.target_hidden_size"] == 64
    assert fields["eagle3.norm_before_residual"] is False
    assert tensors["d2t"].tensor_type == TensorType.I64
    assert tensors["d2t"].data.tolist() == np.flatnonzero(checkpoint.tensors["t2d"]).tolist()
    assert not {"t2d", "token_embd.weight"} & tensors.keys()
    assert not {"d2t", "output.weight"} & read_gguf(tiny.good)[1].keys()


def test_a_target_gguf_and_a_folder_without_weights_give_the_same_file(tiny, checkpoint, tmp_path):
    (tiny.model.save(tmp_path / "target") / "model.safetensors").unlink()
    assert (
        convert(checkpoint.save(tmp_path / "random"), tmp_path / "target").read_bytes()
        == tiny.random.read_bytes()
    )


def test_the_config_may_name_the_target(tiny, checkpoint, tmp_path):
    verifier = {"verifier": {"name_or_path": str(tiny.folder)}}
    folder = tiny_models.as_speculators(checkpoint, speculators_config=verifier).save(tmp_path / "random")
    assert arithmetic_of(convert(folder, None)) == arithmetic_of(tiny.random)


@pytest.mark.parametrize("layout", ["shards", "bin", "old bin", "bin shards"])
def test_every_way_of_storing_weights_gives_the_same_file(tiny, checkpoint, tmp_path, layout):
    folder = checkpoint.save(tmp_path / "random")
    (folder / "model.safetensors").unlink()

    def save(tensors, name):
        if "bin" not in layout:
            return save_file(tensors, folder / name)
        state = {key: torch.tensor(value) for key, value in tensors.items()}
        torch.save(state, folder / name, _use_new_zipfile_serialization=layout != "old bin")

    name = "pytorch_model.bin" if "bin" in layout else "model.safetensors"
    if "shards" in layout:
        shard_of = {key: f"{number % 3}-{name}" for number, key in enumerate(checkpoint.tensors)}
        for shard in set(shard_of.values()):
            save({key: value for key, value in checkpoint.tensors.items() if shard_of[key] == shard}, shard)
        (folder / f"{name}.index.json").write_text(json.dumps({"weight_map": shard_of}))
    else:
        save(checkpoint.tensors, name)
    assert convert(folder, tiny.target).read_bytes() == tiny.random.read_bytes()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_half_precision_is_read_exactly(tiny, checkpoint, tmp_path, dtype, name):
    folder = checkpoint.save(tmp_path / "drafter")
    (folder / "model.safetensors").unlink()
    state = {key: torch.tensor(value) for key, value in checkpoint.tensors.items()}
    state = {key: value.to(dtype) if value.is_floating_point() else value for key, value in state.items()}
    (torch.save if name.endswith(".bin") else save_torch)(state, folder / name)
    written = read_gguf(convert(folder, tiny.target))[1]["fc.weight"].data
    np.testing.assert_array_equal(written, state["fc.weight"].float())


def test_the_size_of_the_pieces_does_not_change_the_file(tiny, checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_VALUES_AT_ONCE", 700)
    assert convert(checkpoint.save(tmp_path / "random"), tiny.target).read_bytes() == tiny.random.read_bytes()


def test_matrices_are_q8_0_by_default_where_their_rows_allow(tiny, tmp_path):
    folder = tiny_models.drafter(tiny.model, intermediate_size=40).save(tmp_path / "drafter")
    convert_drafter(folder, tiny.target, tmp_path / "out.gguf")
    types = {name: tensor.tensor_type.name for name, tensor in read_gguf(tmp_path / "out.gguf")[1].items()}
    assert types.pop("blk.0.ffn_down.weight") == "F16"
    assert types.pop("d2t") == "I64"
    assert types == {name: "F32" if "norm" in name else "Q8_0" for name in types}


@pytest.mark.parametrize(
    "settings",
    [
        {"sliding_window": 512, "use_sliding_window": False},
        {"sliding_window": 512, "layer_types": ["full_attention"]},
        {"draft_vocab_size": None, "rope_scaling": None, "target_hidden_size": None, "eagle_config": None},
        {"attention_bias": False, "tie_word_embeddings": True, "model_type": "qwen2", "pretraining_tp": 1},
        {"rope_scaling": {"rope_type": "default"}, "num_hidden_layers": 40},
        {"use_qk_norm": True, "attention_bias": True, "mlp_bias": True, "num_experts": 8, "bias": True},
        {"eagle_aux_hidden_state_layer_ids": [1, 3, 4]},
        {"eagle_aux_hidden_state_layer_ids": [2, 4, 5]},
    ],
)
def test_settings_that_change_nothing_are_accepted(tiny, tmp_path, settings):
    folder = tiny_models.drafter(tiny.model, **settings).save(tmp_path / "random")
    assert arithmetic_of(convert(folder, tiny.target)) == arithmetic_of(tiny.random)


@pytest.mark.parametrize(
    ("settings", "phrase"),
    [
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [2, 4, 5]}}, "one off the usual"),
        ({"partial_rotary_factor": 0.5}, "copied from the target"),
        ({"architectures": ["Eagle3LlamaForCausalLM"]}, "setting it to 10000"),
    ],
)
def test_doubtful_settings_get_a_warning(tiny, checkpoint, tmp_path, caplog, settings, phrase):
    convert(checkpoint.save(tmp_path / "drafter"), tiny.target)
    assert not caplog.records
    convert(tiny_models.drafter(tiny.model, **settings).save(tmp_path / "drafter"), tiny.target)
    assert phrase in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_in_an_odd_folder(tiny, checkpoint, tmp_path, encoding):
    folder = checkpoint.save(tmp_path / "a [b] 'é' #1:F16" / "random")
    text = "\r\n" + json.dumps(checkpoint.config, indent=2).replace("\n", "\r\n")
    (folder / "config.json").write_bytes(text.encode(encoding))
    assert convert(folder, tiny.target).read_bytes() == tiny.random.read_bytes()


def test_an_identity_d2t_over_the_whole_vocabulary_is_legitimate(tiny, tmp_path):
    checkpoint = tiny_models.drafter(tiny.model, reduced=False)
    checkpoint.tensors |= {"d2t": np.zeros(288, np.int64), "t2d": np.zeros(288, bool)}
    assert read_gguf(convert(checkpoint.save(tmp_path / "d"), tiny.target))[1]["d2t"].data.tolist() == [
        *range(288)
    ]
