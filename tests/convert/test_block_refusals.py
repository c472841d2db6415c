"""A block drafter that would convert wrongly is refused by name."""

import numpy as np
import pytest
import torch

from eagle3_convert import Eagle3Error, Overrides, convert_drafter
from tests.support import tiny_blocks, tiny_models
from tests.support.block_drafters import BUILDERS
from tests.support.commands import assert_refused, run_cli
from tests.support.gguf_files import read_gguf


@pytest.fixture
def refused(tiny, tmp_path_factory):
    def check(checkpoint, *phrases, **overrides):
        folder = tmp_path_factory.mktemp("refused")
        source = checkpoint.save(folder / "source")
        with pytest.raises(Eagle3Error) as caught:
            convert_drafter(source, tiny.target, folder / "out.gguf", overrides=Overrides(**overrides))
        assert all(phrase in str(caught.value) for phrase in phrases), caught.value
        assert [path.name for path in folder.iterdir()] == ["source"]

    return check


@pytest.mark.parametrize("kind", ["dspark", "v4", "v4.1"])
def test_each_missing_extra_or_misshapen_tensor_is_named(tiny, refused, kind):
    checkpoint = BUILDERS[kind](tiny.model)
    optional = ("confidence_head.proj.bias", "confidence_head.proj.weight") if kind == "dspark" else ()
    names = [
        name
        for name in checkpoint.tensors
        if name.startswith("mtp." * (kind != "dspark")) and not name.endswith(("bias_vl", *optional))
    ]
    for name in np.random.default_rng(0).choice(names, 12, replace=False):
        good = checkpoint.tensors.pop(name)
        refused(checkpoint, name.removesuffix(".scale").removesuffix(".weight"))
        checkpoint.tensors[name] = torch.cat([good.view(torch.uint8)] * 3).view(good.dtype)
        refused(checkpoint, "shape")
        checkpoint.tensors[name] = good
    checkpoint.tensors["mtp.0.extra.weight"] = torch.ones(4)
    refused(checkpoint, "mtp.0.extra.weight is unexpected")


@pytest.mark.parametrize("name", ["mtp.1.ffn.experts.2.w3.scale", "mtp.0.attn.wkv.scale"])
def test_a_scale_that_is_not_a_number(tiny, refused, name):
    checkpoint = tiny_blocks.deepseek(tiny.model)
    checkpoint.tensors[name].view(torch.uint8)[-1, -1] = 255
    refused(checkpoint, name.removesuffix("scale"), "NaN")


@pytest.mark.parametrize(
    ("kind", "name"), [("v4.1", "mtp.1.ffn.experts.0.w1"), ("v4", "mtp.0.attn.wq_a"), ("dflash", "fc")]
)
def test_an_incomplete_exl3_layer_is_named(tiny, refused, kind, name):
    checkpoint = BUILDERS[kind](tiny.model)
    del checkpoint.tensors[f"{name}.weight"]
    checkpoint.tensors[f"{name}.trellis"] = torch.zeros(4, 4, 64, dtype=torch.int16)
    refused(checkpoint, "EXL3", name)


@pytest.mark.parametrize(
    ("kind", "key", "value"),
    [
        ("dspark", "markov_head_type", "rnn"),
        ("dspark", "block_size", 17),
        ("dspark", "mask_token_id", 288),
        ("dspark", "target_layer_ids", []),
        ("dflash", "conv_kernel_size", 2),
        ("dflash", "hidden_act", "gelu"),
        ("v4", "hc_mult", 2),
        ("v4", "o_groups", 3),
        ("v4.1", "scoring_func", "sigmoid"),
        ("v4.1", "dspark_num_experts_per_tok", 5),
        ("v4.1", "qk_rope_head_dim", 1024),
        ("v4.1", "swiglu_limit", "ten"),
    ],
)
def test_a_setting_that_cannot_run_is_named(tiny, refused, kind, key, value):
    checkpoint = BUILDERS[kind](tiny.model)
    checkpoint.config.get("text_config", checkpoint.config)[key] = value
    refused(checkpoint, key)


def test_other_mistakes(tiny, refused):
    refused(tiny_blocks.dflash(tiny_models.target(hidden_size=96)), "another target", "hidden size of 96")
    refused(tiny_blocks.dflash(tiny.model, taps=(2, 9)), "another target", "[2, 9]")
    refused(tiny_blocks.dflash(tiny.model), "--norm-output is for EAGLE-3", norm_output=True)
    refused(tiny_blocks.dflash(tiny.model, architectures=["DFlashLagunaModel"]), "variant of DFlash")
    refused(tiny_blocks.dflash(tiny.model, num_target_layers=40), "another target", "40 layers")
    bare = tiny_blocks.deepseek(tiny.model)
    bare.tensors = {name: each for name, each in bare.tensors.items() if not name.startswith("mtp.")}
    refused(bare, "0 DSpark stages")


def test_the_main_models_shards_need_not_be_there(tiny, tmp_path):
    folder = tiny_blocks.deepseek(tiny.model).save(tmp_path / "DeepSeek")
    (folder / "model-00001-of-00004.safetensors").unlink()
    done = run_cli("convert", folder, "-o", tmp_path / "d.gguf")
    assert done.returncode == 0, done.stderr
    assert read_gguf(tmp_path / "d.gguf")[1]["blk.2.ffn_up_exps.weight"].tensor_type.name == "MXFP4"
    (folder / "model-00003-of-00004.safetensors").unlink()
    assert_refused(run_cli("convert", folder, "-o", tmp_path / "d.gguf"), "model-00003")
