"""A checkpoint that would convert wrongly is refused by name, and nothing is written."""

import json
import os
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from eagle3_convert import Eagle3Error, convert_drafter, convert_target
from tests.support import tiny_blocks, tiny_models


@pytest.fixture
def refused(tiny, tmp_path):
    def check(source, *phrases, target=tiny.target, outtype="q8_0"):
        folder = source.save(tmp_path / "source") if isinstance(source, tiny_models.Checkpoint) else source
        (output := tmp_path / "out" / "model.gguf").parent.mkdir(exist_ok=True)
        output.write_text("earlier")
        convert = convert_target if target is None else lambda a, b, c: convert_drafter(a, target, b, c)
        with pytest.raises(Eagle3Error) as caught:
            convert(folder, output, outtype)
        for phrase in phrases:
            assert phrase in str(caught.value).replace(str(tmp_path), "")
        assert {path.name: path.read_text() for path in output.parent.iterdir()} == {"model.gguf": "earlier"}

    return check


WEIGHTS = [name for name in tiny_models.drafter(tiny_models.target()).tensors if name.endswith(".weight")]


@pytest.mark.parametrize("name", WEIGHTS)
def test_each_faulty_tensor_is_named(checkpoint, refused, name):
    good = checkpoint.tensors.pop(name)
    refused(checkpoint, name)
    not_finite = good.copy()
    not_finite.flat[-1] = np.inf if len(name) % 2 else np.nan
    for tensor, phrase in (
        (good[..., :-2], "shape"),
        (good.astype(np.int32), "type I32"),
        (not_finite, "non-finite"),
    ):
        checkpoint.tensors[name] = tensor
        refused(checkpoint, name, phrase)


@pytest.mark.parametrize(
    ("name", "phrase"),
    [
        ("surplus.weight", "surplus.weight is unexpected"),
        ("midlayer.self_attn.q_norm.weight", "k_norm.weight is missing"),
        ("midlayer.self_attn.query_layernorm.weight", "q/k norms after RoPE"),
        ("midlayer.self_attn.k_proj.bias", "k_proj.bias has shape"),
        ("midlayer.post_feedforward_layernorm.weight", "Gemma's norms"),
        ("midlayer.self_attn.kv_b_proj.weight", "MLA"),
        ("midlayer.mlp.experts.0.up_proj.weight", "mixture of experts"),
        ("layers.1.input_layernorm.weight", "not supported"),
        ("mask_hidden", "P-EAGLE"),
        ("fc.weight_scale_2", "NVFP4"),
        ("fc_norm.0.weight", "fc_norm.1.weight is missing"),
        ("draft_id_to_target_id", "under two names"),
    ],
)
def test_tensors_that_the_graph_has_no_place_for_are_named(checkpoint, refused, name, phrase):
    checkpoint.tensors[name] = np.ones(64, np.float32)
    refused(checkpoint, phrase)


@pytest.mark.parametrize(
    ("architecture", "phrase"),
    [
        ("PEagleDraftModel", "P-EAGLE"),
        ("Eagle3DeepseekV2ForCausalLM", "MLA"),
        ("DFlashDraftModel", "DFlash"),
        ("Qwen3DSparkModel", "DSpark"),
        ("EagleSpeculator", "EAGLE-1 or EAGLE-2"),
    ],
)
def test_other_kinds_of_drafter_are_named(checkpoint, refused, architecture, phrase):
    checkpoint.config["architectures"] = [architecture]
    refused(checkpoint, phrase)


@pytest.mark.parametrize("build", [tiny_models.drafter, tiny_blocks.dflash])
def test_a_drafter_with_no_fc_is_called_a_variant_and_not_incomplete(tiny, tmp_path, build):
    checkpoint = build(tiny.model)
    del checkpoint.tensors["fc.weight"]
    with pytest.raises(Eagle3Error, match=r"has no fc\.weight .* variant that is not supported") as caught:
        convert_drafter(checkpoint.save(tmp_path / "source"), tiny.target, tmp_path / "out.gguf")
    assert "complete checkpoint" not in str(caught.value)


def test_taps_that_disagree_with_the_width_of_fc(checkpoint, refused):
    checkpoint.tensors["fc.weight"] = np.ones((64, 256), np.float32)
    refused(checkpoint, "takes 4 taps", "there are 3", "--taps")


def test_a_value_too_large_for_halves_is_named(checkpoint, refused):
    checkpoint.tensors["fc.weight"][3, 3] = 1e6
    refused(checkpoint, "fc.weight", "--outtype bf16", outtype="f16")


MAP_FAULTS = {
    "no d2t": (lambda t: {"d2t": None}, "reduced lm_head.weight (224 of 288 tokens) but no d2t"),
    "no maps": (lambda t: {"d2t": None, "t2d": None}, "no d2t"),
    "no head": (lambda t: {"lm_head.weight": None}, "d2t but no lm_head.weight"),
    "no head or maps": (lambda t: {"lm_head.weight": None, "d2t": None, "t2d": None}, "draft_vocab_size"),
    "a whole head": (lambda t: {"lm_head.weight": np.ones((288, 64), np.float32)}, "has 288 rows"),
    "float d2t": (lambda t: {"d2t": t["d2t"].astype(np.float32)}, "type F32"),
    "rank-2 d2t": (lambda t: {"d2t": t["d2t"][None]}, "shape [1, 224]"),
    "absolute ids": (lambda t: {"d2t": t["d2t"] + np.arange(224)}, "outside the vocabulary"),
    "negative ids": (lambda t: {"d2t": t["d2t"] - 100}, "outside the vocabulary"),
    "repeated ids": (lambda t: {"d2t": -np.arange(224)}, "same token"),
    "rank-2 t2d": (lambda t: {"t2d": t["t2d"][None]}, "rank-1 mask"),
    "short t2d": (lambda t: {"t2d": t["t2d"][:-1]}, "rank-1 mask"),
    "t2d of indices": (lambda t: {"t2d": np.cumsum(t["t2d"]) * t["t2d"]}, "disagree"),
    "another t2d": (lambda t: {"t2d": np.roll(t["t2d"], 1)}, "disagree"),
}


@pytest.mark.parametrize("fault", MAP_FAULTS)
def test_the_head_and_its_maps_must_agree(checkpoint, refused, fault):
    change, phrase = MAP_FAULTS[fault]
    tensors = checkpoint.tensors | change(checkpoint.tensors)
    checkpoint.tensors = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    refused(checkpoint, phrase)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("num_key_value_heads", 3),
        ("head_dim", 63),
        ("hidden_size", "64"),
        ("hidden_size", None),
        ("intermediate_size", -1),
        ("num_attention_heads", 0),
        ("rms_norm_eps", float("nan")),
        ("rope_theta", 0),
        ("norm_before_residual", "yes"),
        ("draft_vocab_size", 100),
        ("eagle_config", [1, 2, 3]),
        ("architectures", ["LlamaForCausalLMEagle4"]),
        ("hidden_act", "mish"),
        ("use_aux_hidden_state", False),
        ("parallel_drafting", True),
        ("rope_is_neox_style", False),
        ("partial_rotary_factor", 0.05),
        ("norm_type", "layernorm"),
        ("layer_types", ["linear_attention"]),
        ("final_logit_softcapping", 30.0),
        ("kv_lora_rank", 512),
        ("rope_scaling", {"type": "longrope", "factor": 2}),
        ("rope_parameters", {"other_attention": {"rope_theta": 1e6}}),
        ("eagle_aux_hidden_state_layer_ids", [1, 2, 3, 4]),
        ("eagle_aux_hidden_state_layer_ids", [3, 4, 5]),
    ],
)
def test_impossible_and_unhandled_settings_are_named(checkpoint, refused, key, value):
    checkpoint.config[key] = value
    refused(checkpoint, key)


def test_nested_settings_are_checked_too(tiny, checkpoint, refused):
    refused(tiny_models.drafter(tiny.model, eagle_config={"use_last_layernorm": False}), "use_last_layernorm")
    refused(tiny_models.as_speculators(checkpoint, norm_output="yes"), "norm_output")
    for key, value in (("hidden_act", "mish"), ("model_type", "gemma")):
        refused(tiny_models.as_speculators(tiny_models.drafter(tiny.model, **{key: value})), key)


def test_taps_that_contradict_each_other_or_pass_the_last_layer(tiny, refused):
    nested = {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 3, 7]}}
    refused(tiny_models.drafter(tiny.model, eagle_aux_hidden_state_layer_ids=[2, 4, 9]), "layers 0 to 7")
    refused(
        tiny_models.drafter(tiny.model, eagle_aux_hidden_state_layer_ids=[2, 3, 4], **nested), "contradicts"
    )


def test_what_cannot_be_borrowed_must_be_there(tiny, refused):
    narrow = {"hidden_size": 32, "target_hidden_size": 64}
    refused(tiny_models.drafter(tiny.model, **narrow), "no embed_tokens.weight", "cannot borrow")
    refused(tiny_models.drafter(tiny.model, embedding=True, head=False, **narrow), "no lm_head.weight")


def test_an_earlier_eagle_is_recognised(checkpoint, refused):
    checkpoint.config["architectures"] = ["LlamaForCausalLM"]
    checkpoint.tensors = {name.replace("midlayer", "layers.0"): t for name, t in checkpoint.tensors.items()}
    checkpoint.tensors["fc.weight"] = checkpoint.tensors["fc.weight"][:, :128]
    for name in ("layers.0.hidden_norm.weight", "norm.weight", "lm_head.weight", "d2t", "t2d"):
        del checkpoint.tensors[name]
    refused(checkpoint, "EAGLE-1")


@pytest.mark.parametrize(
    ("settings", "phrase"),
    [
        ({"hidden_size": 96}, "hidden size of 64, not 96"),
        ({"vocab_size": 320}, "vocabulary of 288 tokens, not 320"),
        ({"num_hidden_layers": 2}, "layers 0 to 1"),
    ],
)
def test_the_wrong_target(checkpoint, refused, tmp_path, settings, phrase):
    refused(checkpoint, phrase, target=tiny_models.target(**settings).save(tmp_path / "target"))


class RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_pickle_never_runs(checkpoint, refused, tmp_path):
    folder = checkpoint.save(tmp_path / "pickled")
    (folder / "model.safetensors").unlink()
    refused(folder, "no weights")
    torch.save({"fc.weight": RunsCode(tmp_path / "ran")}, folder / "pytorch_model.bin")
    refused(folder, "can run code")
    assert not (tmp_path / "ran").exists()
    torch.save({"state": {"fc.weight": torch.ones(2)}}, folder / "pytorch_model.bin")
    refused(folder, "plain dictionary")
    os.truncate(folder / "pytorch_model.bin", 300)
    refused(folder, "cut short")


@pytest.mark.parametrize(
    ("shard", "phrase"),
    [("../model.safetensors", "outside its folder"), ("absent.safetensors", "lacks the shard")],
)
def test_a_bad_shard_index(checkpoint, refused, tmp_path, shard, phrase):
    folder = checkpoint.save(tmp_path / "sharded")
    (folder / "model.safetensors").rename(tmp_path / "model.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"fc.weight": shard}}))
    refused(folder, phrase)


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        pytest.param(b'{"hidden_size": 64,', "not valid JSON", id="cut"),
        pytest.param(b"[]", "JSON object", id="list"),
        pytest.param(b"\x80\x81", "not UTF-8", id="binary"),
        pytest.param(b'{"a":' * 40 + b"1" + b"}" * 40, "32 levels", id="deep"),
        pytest.param(b"[" * 100_000, "32 levels", id="very deep"),
        pytest.param(b" " * (17 << 20), "16 MiB", id="large"),
    ],
)
def test_an_unreadable_config(checkpoint, refused, tmp_path, content, phrase):
    (checkpoint.save(tmp_path / "drafter") / "config.json").write_bytes(content)
    refused(tmp_path / "drafter", "config.json", phrase)


def test_too_little_room_is_noticed_before_writing(checkpoint, refused, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    refused(checkpoint, "disk is full")


def test_targets_of_other_families_are_told_to_pass_a_gguf(refused):
    for settings in (
        {"architectures": ["GemmaForCausalLM"]},
        {"rope_scaling": {"type": "yarn", "factor": 4}},
    ):
        refused(tiny_models.target(**settings), "Pass a GGUF", target=None)
    for change in ({"pre_tokenizer": {"type": "Metaspace"}}, {"normalizer": {"type": "Lowercase"}}):
        model = tiny_models.target()
        model.other_files["tokenizer.json"] |= change
        refused(model, "byte-level BPE", "Pass a GGUF", target=None)


def test_a_targets_manifest_and_tokenizer_are_strict_too(refused):
    model = tiny_models.target()
    del model.tensors["lm_head.weight"]
    refused(model, "lm_head.weight is missing", target=None)
    refused(tiny_models.target(vocab_size=200), "vocab_size is 200", target=None)
    del model.other_files["tokenizer.json"]["model"]["merges"]
    refused(model, "malformed", "merges", target=None)
