"""The other block drafters convert as llama.cpp's converter converts them, or are refused by name."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from gguf import dequantize
from huggingface_hub import snapshot_download

from eagle3_convert import Eagle3Error, convert_drafter
from eagle3_convert.block.description import describe_block_checkpoint
from eagle3_convert.block.qwen3_config import FAMILIES
from eagle3_convert.readers.sources import locate
from eagle3_gguf.models.defaults import TARGET_OF_LONE_DRAFTER
from tests.convert.test_against_llama_cpp import assert_same, their_conversion
from tests.support import block_variants, tiny_blocks, tiny_models
from tests.support.block_drafters import BUILDERS, converted
from tests.support.block_variants import VARIANTS
from tests.support.gguf_files import read_gguf


@pytest.fixture(scope="module")
def both_conversions(llama_sources, tmp_path_factory):
    """Gives a function that converts a drafter with our converter and with theirs."""
    # Their converter takes only tokenizers that it knows.
    model, target = tiny_models.target(vocab_size=49152), tmp_path_factory.mktemp("target")
    tokenizer = snapshot_download(TARGET_OF_LONE_DRAFTER, allow_patterns=["*.json"])
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(f"{tokenizer}/{name}", target / name)
    (target / "config.json").write_text(json.dumps(model.config | {"architectures": ["Qwen2ForCausalLM"]}))

    def convert(build, outtype):
        folder = tmp_path_factory.mktemp("drafter")
        source = build(model).save(folder / "source")
        convert_drafter(source, target, folder / "ours.gguf", outtype)
        options = ["--target-model-dir", target]
        return folder / "ours.gguf", their_conversion(
            llama_sources, source, folder / "theirs.gguf", outtype, *options
        )

    return convert


@pytest.mark.slow
@pytest.mark.parametrize("kind", VARIANTS)
def test_the_file_equals_that_of_llama_cpps_converter(both_conversions, kind):
    assert_same(*both_conversions(VARIANTS[kind], "q8_0"))


@pytest.mark.slow
def test_nvfp4_has_the_values_that_llama_cpps_converter_gives_it(both_conversions):
    files = both_conversions(lambda model: block_variants.in_nvfp4(block_variants.nemotron(model)), "f32")
    ours, theirs = (read_gguf(path)[1] for path in files)
    packed = [name for name, tensor in theirs.items() if tensor.tensor_type.name == "NVFP4"]
    assert len(packed) == 5
    for name in packed:
        values = dequantize(theirs[name].data, theirs[name].tensor_type)
        assert np.array_equal(ours[name].data, values * theirs[name.replace("weight", "scale")].data)


def test_every_block_drafter_of_llama_cpps_converter_has_a_family(llama_sources):
    """Those that come within their target's checkpoint, DeepSeek's and Mistral's, have no class name."""
    pattern = r"(?:@ModelBase\.register\(([^)]*)\)\n(?:@.*\n)*)?class (\w+)\((\w+)\):\n((?:(?: .*)?\n)*)"
    sources = (path.read_text("utf-8") for path in (llama_sources / "conversion").glob("*.py"))
    found = (each for text in sources for each in re.findall(pattern, text))
    classes = {name: (registered, parent, body) for registered, name, parent, body in found}

    def is_block_drafter(name):
        _, parent, body = classes.get(name, ("", None, ""))
        return "MODEL_ARCH.DFLASH" in body or (parent is not None and is_block_drafter(parent))

    names = set(re.findall(r"\w+", " ".join(classes[name][0] for name in filter(is_block_drafter, classes))))
    assert names ^ FAMILIES.keys() == {"DeepseekV4DSparkModel", "DFlashSpeculator"}


def set_everywhere(checkpoint, key, value):
    config = checkpoint.config.get("text_config", checkpoint.config)
    config.get("dflash_config", config)[key] = value
    return checkpoint


@pytest.mark.parametrize(
    ("kind", "key", "value"),
    [
        ("dflash2", "selector_top_k", 8),
        ("dflash2", "selector_rank", None),
        ("dflash2", "conv_group_size", 7),
        ("dflash2", "sample_from_anchor", True),
        ("lilicorr", "lilicorr_num_heads", 3),
        ("lilicorr", "lilicorr_num_layers", 3),
        ("lilicorr", "lilicorr_vector_eps", -1),
        ("lfm2", "rope_is_neox_style", "no"),
        ("nemotron", "conv_kernel_size", 2),
        ("gemma4", "attention_k_eq_v", False),
        ("gemma4", "layer_types", ["sliding_attention"] * 2),
        ("gemma4", "hidden_activation", "relu"),
        ("minimax", "swiglu_limit", 10),
        ("minimax", "dspark_hybrid_context_fusion", True),
    ],
)
def test_a_setting_that_cannot_run_is_named(tiny, tmp_path, kind, key, value):
    with pytest.raises(Eagle3Error, match=key):
        converted(set_everywhere(VARIANTS[kind](tiny.model), key, value), tiny.target, tmp_path)


@pytest.mark.parametrize("kind", ["dflash2", "lilicorr", "gemma4"])
def test_a_missing_or_misshapen_tensor_is_named(tiny, tmp_path, kind):
    checkpoint = VARIANTS[kind](tiny.model)
    added = checkpoint.tensors.keys() - tiny_blocks.dspark(tiny.model, own_tables=True).tensors.keys()
    for name in sorted(name for name in added if "sink" not in name)[::3]:
        good = checkpoint.tensors.pop(name)
        with pytest.raises(Eagle3Error, match=f"{name} is missing"):
            converted(checkpoint, tiny.target, tmp_path)
        checkpoint.tensors[name] = torch.ones(3, 3, 3)
        with pytest.raises(Eagle3Error, match=f"{name} has shape"):
            converted(checkpoint, tiny.target, tmp_path)
        checkpoint.tensors[name] = good


def test_sinks_that_the_config_asks_for_must_be_there(tiny, tmp_path):
    with pytest.raises(Eagle3Error, match="attention_sink_bias is missing"):
        converted(tiny_blocks.dspark(tiny.model, attention_sink_bias=True), tiny.target, tmp_path)


def test_nvfp4_with_scales_that_do_not_fit(tiny, tmp_path):
    checkpoint = block_variants.in_nvfp4(tiny_blocks.dflash(tiny.model))
    checkpoint.tensors["fc.weight_scale"] = checkpoint.tensors["fc.weight_scale"][:, ::2]
    with pytest.raises(Eagle3Error, match=r"fc\.weight .* is not NVFP4"):
        converted(checkpoint, tiny.target, tmp_path)


@pytest.mark.parametrize("kind", [*BUILDERS, *VARIANTS])
def test_published_layouts_have_no_unknown_settings(tiny, tmp_path, caplog, kind):
    converted((BUILDERS | VARIANTS)[kind](tiny.model), tiny.target, tmp_path)
    assert "does not know" not in caplog.text


@pytest.mark.parametrize(
    ("kind", "key", "value"),
    [
        ("dflash", "shift_label", True),
        ("dflash", "projector_type", "domino"),
        ("v4.1", "dspark_temperature", 2),
        ("gemma4", "final_logit_softcapping", 30.0),
    ],
)
def test_a_setting_that_is_left_out_is_named_in_a_warning(tiny, tmp_path, caplog, kind, key, value):
    converted(set_everywhere((BUILDERS | VARIANTS)[kind](tiny.model), key, value), tiny.target, tmp_path)
    assert [record.levelname for record in caplog.records if key in record.message] == ["WARNING"]


@pytest.mark.parametrize(("kind", "method"), [("dflash2", "DFlash2"), ("lilicorr", "LiLiCorr")])
def test_inspect_names_the_method(tiny, tmp_path, kind, method):
    report = describe_block_checkpoint(locate(VARIANTS[kind](tiny.model).save(tmp_path)), None)
    assert (report["method"], report["heads"], report["most_drafts"]) == (method, ["lattice"], 4)
    assert report["llama_server"].endswith(f"--spec-type draft-{kind}")
