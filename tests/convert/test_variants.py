"""The converter reads each dialect and number format of EAGLE-3, and applies overrides."""

import logging

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from eagle3_convert import Eagle3Error, Overrides, convert_drafter
from eagle3_gguf.models.conversion import convert
from tests.support import tiny_models
from tests.support.commands import run_cli
from tests.support.eagle3_drafters import converted
from tests.support.eagle3_variants import NESTED
from tests.support.gguf_files import arithmetic_of, read_gguf


def in_layers(checkpoint):
    tensors = {name.replace("midlayer.", "layers.0."): each for name, each in checkpoint.tensors.items()}
    return tiny_models.Checkpoint(checkpoint.config, tensors)


TORCHSPEC = {"_torchspec_version": "0.1"}
DIALECTS = [
    ("SpecForge", {"eagle_config": {NESTED: [1, 3, 6]}}, None, [2, 4, 7], "as SpecForge means"),
    ("SpecForge", {NESTED: [1, 3, 6]}, None, [2, 4, 7], "start at 1"),
    ("SpecForge", {NESTED: [2, 3, 6]}, None, [2, 3, 6], "start at 2"),
    ("SpecForge", {"eagle_config": {NESTED: None}}, None, [2, 4, 5], "assumed"),
    (
        "ModelOpt",
        {"eagle_config": {NESTED: [0, 3, 6], "norm_before_fc": None}},
        in_layers,
        [1, 4, 7],
        "outputs",
    ),
    (
        "ModelOpt",
        {"eagle_config": {NESTED: [4, 6, 8]}},
        in_layers,
        [4, 6, 8],
        "no layer's output has the number 8",
    ),
    ("TorchSpec", TORCHSPEC | {NESTED: [3, 4, 6]}, None, [4, 5, 7], "outputs"),
    ("TorchSpec", TORCHSPEC | {"eagle_config": {NESTED: [1, 4, 6]}}, in_layers, [2, 5, 7], "outputs"),
    (
        "TorchSpec",
        TORCHSPEC | {"eagle_config": {NESTED: [2, 4, 6]}, "model_type": "kimi_k2"},
        in_layers,
        [2, 4, 6],
        "inputs",
    ),
    (
        "AngelSlim",
        {"architectures": ["Eagle3LlamaForCausalLM"], "aux_hidden_states_layer_ids": [2, 3, 6]},
        None,
        [3, 4, 7],
        "outputs",
    ),
    (
        "DeepSpec",
        {"architectures": ["Qwen3Eagle3Model"], "target_layer_ids": [2, 3, 6]},
        in_layers,
        [3, 4, 7],
        "outputs",
    ),
    (
        "speculators",
        {},
        lambda each: tiny_models.as_speculators(each, **{NESTED: [1, 3, 6]}),
        [1, 3, 6],
        "inputs",
    ),
    ("SafeAILab", {"architectures": ["LlamaForCausalLM"]}, None, [2, 4, 5], "assumed"),
]


@pytest.mark.parametrize(("dialect", "settings", "change", "taps", "rule"), DIALECTS)
def test_the_file_records_the_dialect_the_taps_and_why(tiny, tmp_path, dialect, settings, change, taps, rule):
    checkpoint = tiny_models.drafter(tiny.model, **settings)
    fields = read_gguf(converted(change(checkpoint) if change else checkpoint, tiny, tmp_path)[1])[0]
    assert (fields["eagle3.dialect"], fields["eagle3.target_layers"]) == (dialect, taps)
    assert rule in fields["eagle3.tap_rule"]


def test_vllms_names_and_stacked_matrices_and_zero_biases(tiny, tmp_path):
    checkpoint = in_layers(tiny_models.drafter(tiny.model, attention_bias=True))
    old, layer = checkpoint.tensors, "layers.0."
    for stack, parts in (
        ("self_attn.qkv", [f"self_attn.{x}" for x in "qkv"]),
        ("mlp.gate_up", ["mlp.gate", "mlp.up"]),
    ):
        old[f"{layer}{stack}_proj.weight"] = np.concatenate(
            [old.pop(f"{layer}{part}_proj.weight") for part in parts]
        )
    old[f"{layer}self_attn.o_proj.bias"] = old["fc.bias"] = np.zeros(64, np.float32)
    old["draft_id_to_target_id"] = old.pop("d2t")
    checkpoint.tensors = {
        name if "_head" in name or "_id" in name else f"model.{name}": each for name, each in old.items()
    }
    assert arithmetic_of(converted(checkpoint, tiny, tmp_path)[1]) == arithmetic_of(tiny.random)


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize(
    ("dtype", "suffix", "block"),
    [
        (torch.float8_e4m3fn, "_scale", None),
        (torch.float8_e4m3fn, "_scale", (1, 9999)),
        (torch.float8_e4m3fn, "_scale_inv", (128, 128)),
        (torch.float8_e5m2, "_scale_inv", (48, 40)),
    ],
)
def test_fp8_weights_are_multiplied_by_their_scales(tiny, tmp_path, monkeypatch, dtype, suffix, block, file):
    monkeypatch.setattr("eagle3_convert.writers.writer._VALUES_AT_ONCE", 5000)
    stated = {
        "quantization_config": {
            "quant_method": "fp8",
            "weight_block_size": block if "inv" in suffix else None,
        }
    }
    folder = tiny_models.drafter(tiny.model, **stated).save(tmp_path / "fp8")
    tensors, expected = load_file(folder / "model.safetensors"), tiny_models.drafter(tiny.model)
    for name in [name for name, each in tensors.items() if each.dim() == 2]:
        rows, columns = (
            torch.arange(size) // step
            for size, step in zip(tensors[name].shape, block or (9999, 9999), strict=True)
        )
        scales = torch.rand(rows[-1] + 1, columns[-1] + 1) / 100 + 0.01
        tensors[name] = (tensors[name] * 20).to(dtype)
        expected.tensors[name] = (tensors[name].float() * scales[rows][:, columns]).numpy()
        tensors |= {
            name + suffix: scales if block else scales[0, 0],
            name.replace("weight", "input_scale"): torch.tensor(2.0),
        }
    (folder / "model.safetensors").unlink()
    (torch.save if file.endswith(".bin") else save_file)(tensors, folder / file)
    convert_drafter(folder, tiny.target, tmp_path / "fp8.gguf", "f32")
    assert arithmetic_of(tmp_path / "fp8.gguf") == arithmetic_of(converted(expected, tiny, tmp_path)[1])


def test_rows_that_only_pad_the_vocabulary_are_dropped(tiny, tmp_path):
    checkpoint = tiny_models.drafter(tiny.model, embedding=True, reduced=False)
    expected = arithmetic_of(converted(checkpoint, tiny, tmp_path)[1])
    checkpoint.config |= {"vocab_size": 320, "draft_vocab_size": 320}
    for name in ("embed_tokens.weight", "lm_head.weight"):
        checkpoint.tensors[name] = np.pad(checkpoint.tensors[name], ((0, 32), (0, 0)))
    assert arithmetic_of(converted(checkpoint, tiny, tmp_path)[1]) == expected


def test_no_llama_server_command_is_printed_where_it_would_abort(tiny, tmp_path):
    target = tiny_models.target(architectures=["Gemma2ForCausalLM"], model_type="gemma2").save(
        tmp_path / "gemma2"
    )
    printed = run_cli("convert", tiny.random_folder, "--target", target, "-o", tmp_path).stdout
    assert "generate -m TARGET.gguf" in printed
    assert "llama-server" not in printed


def test_a_lone_subfolder_is_found_and_several_are_listed(tiny, tmp_path):
    tiny_models.drafter(tiny.model).save(tmp_path / "repo" / "full")
    assert arithmetic_of(convert(tmp_path / "repo", tiny.target, tmp_path, "f32").output) == arithmetic_of(
        tiny.random
    )
    tiny_models.drafter(tiny.model).save(tmp_path / "repo" / "compressed")
    with pytest.raises(Eagle3Error, match=r"repo/compressed, .*repo/full"):
        convert(tmp_path / "repo", tiny.target, tmp_path, None)


def test_overrides_mend_a_checkpoint_and_its_gguf_alike(tiny, tmp_path):
    right = tiny_models.drafter(
        tiny.model,
        rope_theta=77,
        norm_output=True,
        norm_before_residual=True,
        eagle_config={NESTED: [0, 2, 7]},
    )
    expected = arithmetic_of(converted(right, tiny, tmp_path)[1])
    flags = ["--taps", "1, 3, 8", "--rope-base", "77", "--norm-output", "--norm-before-residual"]
    for source, more in ((tiny.random_folder, ["--outtype", "f32"]), (tiny.random, [])):
        done = run_cli(
            "convert",
            source,
            "--target",
            tiny.target,
            "-o",
            output := tmp_path / "mended.gguf",
            *flags,
            *more,
        )
        assert arithmetic_of(output) == expected, done.stderr
        assert read_gguf(output)[0]["eagle3.tap_rule"] == "given with --taps"
        assert "llama-server" not in done.stdout
        assert "needs eagle3-gguf" in done.stderr
    back = Overrides((2, 4, 5), 5000, norm_before_residual=False, norm_output=False)
    assert arithmetic_of(convert(output, None, tmp_path, None, back).output) == arithmetic_of(tiny.random)


@pytest.mark.parametrize(
    ("overrides", "phrase"),
    [
        ({"taps": [2, 4]}, "3 taps"),
        ({"taps": [2, 4, 9]}, "at most 8. Correct --taps"),
        ({"taps": [-1]}, "--taps"),
        ({"rope_base": 0}, "--rope-base"),
    ],
)
def test_bad_overrides(tiny, tmp_path, overrides, phrase):
    for source in (tiny.random_folder, tiny.random):
        with pytest.raises(Eagle3Error, match=phrase):
            convert(source, tiny.target, tmp_path, None, Overrides(**overrides))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("settings", "phrase"),
    [
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "exact up to 2048"),
        ({"norm_before_fc": True}, "no input_norm.weight"),
        ({"fc_norm": True}, "no fc_norm.0.weight"),
    ],
)
def test_settings_that_are_left_out_get_a_warning(tiny, tmp_path, caplog, settings, phrase):
    with caplog.at_level(logging.WARNING):
        path = converted(tiny_models.drafter(tiny.model, **settings), tiny, tmp_path)[1]
    assert phrase in caplog.text
    assert arithmetic_of(path) == arithmetic_of(tiny.random)
