"""Each family of targets converts to a model that computes what transformers does, or is refused by name."""

import json
import shlex
import shutil
import subprocess
import sys
from functools import cache
from types import SimpleNamespace

import pytest
import torch
from safetensors.numpy import load_file, save_file
from transformers import AutoModelForCausalLM

from eagle3_convert import Eagle3Error, convert_drafter, convert_target
from eagle3_convert.inspection import inspect
from eagle3_convert.readers.gguf_header import read_header
from eagle3_convert.readers.sources import Checkpoint
from eagle3_convert.targets.families import FAMILIES
from eagle3_convert.targets.remedy import pass_a_gguf
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.llama.target_context import TargetContext
from tests.support import tiny_models
from tests.support.draft_trace import relative_error
from tests.support.eagle3_drafters import LLAMA3, TOLERANCE
from tests.support.generation import decode_all
from tests.support.gguf_files import arithmetic_of, edit_gguf
from tests.support.prompts import PROMPT
from tests.support.tiny_families import (
    CONFIGS,
    SENTENCEPIECE_VOCABULARY,
    save_family,
    save_sentencepiece,
    with_settings,
)


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    """Gives a function that returns a family's folder, its GGUF, and its logits in transformers."""

    @cache
    def make(name):
        folder = save_family(name, tmp_path_factory.mktemp("family"))
        convert_target(folder, gguf := folder / "target.gguf", "f32")
        with torch.no_grad():
            logits = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([PROMPT])).logits[0].numpy()
        return SimpleNamespace(folder=folder, gguf=gguf, logits=logits)

    return make


def logits_of(path):
    with LlamaModel(path) as model:
        return decode_all(TargetContext(model, cells=64, outputs=64), PROMPT)


def save_config(folder, name, **settings):
    """Saves a checkpoint with no weights, which is enough for whatever is decided before they are fetched."""
    config = with_settings(CONFIGS[name], **settings)
    return tiny_models.Checkpoint(config, {}, tiny_models.tokenizer_files()).save(folder)


def test_every_class_in_the_table_is_tested():
    tested = {config["architectures"][0] for config in CONFIGS.values()}
    listed = {name for family in FAMILIES for name in family.classes}
    assert listed - tested == {"LlamaForCausalLM", "Qwen3ForCausalLM"}  # in llama/test_target_context.py


@pytest.mark.parametrize("name", CONFIGS)
def test_the_logits_equal_those_of_transformers(family, name):
    assert relative_error(logits_of(family(name).gguf), family(name).logits) < TOLERANCE


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("smollm3", "smollm3.rope.freq_base", 1e4),
        ("granite", "granite.attention.scale", 0.25),
        ("granite", "granite.residual_scale", 1.0),
        ("granitemoe", "granitemoe.embedding_scale", 1.0),
        ("granitemoe", "granitemoe.expert_used_count", 1),
        ("gemma3", "gemma3.rope.freq_base_swa", 1e4),
        ("gemma3", "gemma3.attention.sliding_window", 5),
        ("gemma3", "gemma3.final_logit_softcapping", 0.0),
        ("gemma3 by layer", "gemma3.attention.sliding_window_pattern", [True] * 5 + [False]),
        ("gemma3 by layer", "gemma3.rope.scaling.factor", 1.0),
        ("phi3 long", "phi3.rope.scaling.attn_factor", 1.0),
        ("phi3 long", "phi3.rope.scaling.original_context_length", 8),
    ],
)
def test_that_comparison_notices_a_wrong_setting(family, tmp_path, name, key, value):
    wrong = edit_gguf(family(name).gguf, tmp_path / "wrong.gguf", {key: value})
    assert relative_error(logits_of(wrong), family(name).logits) > 2 * TOLERANCE


def test_both_layouts_of_a_multimodal_checkpoint_convert_alike(family, tmp_path):
    original = family("gemma3 multimodal")
    folder = shutil.copytree(original.folder, tmp_path / "new layout")
    old = load_file(folder / "model.safetensors")
    assert "language_model.model.norm.weight" in old
    new = {f"model.{name.replace('language_model.model.', 'language_model.')}": old[name] for name in old}
    save_file(new, folder / "model.safetensors")
    convert_target(folder, tmp_path / "new.gguf", "f32")
    assert arithmetic_of(tmp_path / "new.gguf") == arithmetic_of(original.gguf)
    save_file(old | new, folder / "model.safetensors")
    with pytest.raises(Eagle3Error, match="under two names"):
        convert_target(folder, tmp_path / "both.gguf")


@pytest.mark.parametrize("name", ["mistral", "smollm3", "granitemoe", "qwen2", "gemma3 multimodal", "phi3"])
def test_a_drafter_converts_for_the_folder_as_it_does_for_the_gguf(family, tmp_path, name):
    folder = shutil.copytree(family(name).folder, tmp_path / "target")
    size = tiny_models.VOCABULARY
    if name in ("mistral", "gemma3 multimodal", "phi3"):
        save_family(name, folder, vocab_size=(size := SENTENCEPIECE_VOCABULARY))
        save_sentencepiece(folder, like_gemma="gemma" in name)
    convert_target(folder, tmp_path / "target.gguf")
    (folder / "model.safetensors").unlink()
    drafter = tiny_models.drafter(tiny_models.Checkpoint({"hidden_size": 64, "vocab_size": size}, {}))
    for target in ("target", "target.gguf"):
        convert_drafter(
            drafter.save(tmp_path / "drafter"), tmp_path / target, tmp_path / f"for {target}.gguf"
        )
    assert arithmetic_of(tmp_path / "for target.gguf") == arithmetic_of(tmp_path / "for target.gguf.gguf")


def test_a_multimodal_config_need_not_state_its_vocabulary(tmp_path):
    config = json.loads((save_config(tmp_path, "gemma3 multimodal") / "config.json").read_text())
    del config["text_config"]["vocab_size"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "model.safetensors").unlink()
    assert inspect(tmp_path)["vocabulary"] == 262208


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("mistral", "layer_types", ["linear_attention"] * 6),
        ("mistral", "attention_multiplier", 0.5),
        ("smollm3", "no_rope_layers", [1, 0, 1, 0, 1, 0]),
        ("smollm3", "no_rope_layers", 4),
        ("smollm3", "rope_scaling", LLAMA3),
        ("granite", "attention_bias", True),
        ("granite", "logits_scaling", 0),
        ("granite", "num_local_experts", 4),
        ("granitemoe", "num_local_experts", 5000),
        ("granitemoe", "num_experts_per_tok", 5),
        ("qwen2", "head_dim", 32),
        ("qwen2", "rope_scaling", {"type": "yarn", "factor": 4}),
        ("qwen2", "rope_scaling", LLAMA3),
        ("qwen2", "quantization_config", {"quant_method": "awq"}),
        ("gemma3", "query_pre_attn_scalar", 16),
        ("gemma3", "hidden_activation", "silu"),
        ("gemma3", "attn_logit_softcapping", 50.0),
        ("gemma3", "use_bidirectional_attention", True),
        ("gemma3", "layer_types", ["full_attention"]),
        ("gemma3", "layer_types", ["chunked_attention"] * 6),
        ("gemma3", "rope_scaling", LLAMA3),
        ("gemma3", "rope_scaling", {"rope_type": "yarn", "factor": 4}),
        ("gemma3", "rope_parameters", {"rope_theta": 1e4}),
        ("gemma3", "rope_parameters", {"sliding_attention": {"rope_type": "linear", "factor": 2}}),
        ("gemma3 multimodal", "partial_rotary_factor", 0.5),
        ("phi3", "hidden_act", "gelu"),
        ("phi3", "head_dim", 32),
        ("phi3", "rope_scaling", {"type": "linear", "factor": 2}),
        ("phi3 long", "partial_rotary_factor", 0.2),
    ],
)
def test_a_setting_that_llama_cpp_would_not_follow_is_named(tmp_path, name, key, value):
    with pytest.raises(Eagle3Error, match=f"sets {key} to"):
        convert_target(save_config(tmp_path / "model", name, **{key: value}), tmp_path / "model.gguf")


@pytest.mark.parametrize(
    ("name", "settings", "phrase"),
    [
        ("qwen2", {"use_sliding_window": True}, "sets sliding_window to 4"),
        ("smollm3", {"no_rope_layers": None, "no_rope_layer_interval": 3}, "sets no_rope_layer_interval"),
        ("gemma3", {"num_hidden_layers": 62}, "llama.cpp uses 16"),
        ("phi3 long", {"partial_rotary_factor": 1}, "long_factor .* a list of 8 numbers"),
    ],
)
def test_settings_that_cannot_go_together_are_named(tmp_path, name, settings, phrase):
    with pytest.raises(Eagle3Error, match=phrase):
        convert_target(save_config(tmp_path / "model", name, **settings), tmp_path / "model.gguf")


@pytest.mark.parametrize(("name", "window"), [("mistral", 4096), ("phi3", 2047), ("phi3", 262144)])
def test_a_window_that_llama_cpp_does_not_apply_is_warned_of(family, tmp_path, caplog, name, window):
    folder = shutil.copytree(family(name).folder, tmp_path / "model")
    (folder / "config.json").write_text(json.dumps(CONFIGS[name] | {"sliding_window": window}))
    caplog.clear()
    convert_target(folder, tmp_path / "model.gguf")
    assert (f"Past {window} tokens" in caplog.text) == (window < 262144)


def test_the_recommended_sampling_is_kept(tmp_path):
    model = tiny_models.target(num_hidden_layers=1)
    model.other_files["generation_config.json"] = {
        "top_k": 20,
        "temperature": 1,
        "top_p": "high",
        "min_p": 1e99,
    }
    convert_target(model.save(tmp_path), tmp_path / "model.gguf")
    kept = {key: entry.value for key, entry in read_header(tmp_path / "model.gguf").metadata.items()}
    assert {key: kept[key] for key in kept if "sampling" in key} == {
        "general.sampling.top_k": 20,
        "general.sampling.temp": 1.0,
    }


def test_a_checkpoint_on_the_hub_is_first_downloaded():
    remedy = pass_a_gguf(
        Checkpoint("org/name/sub", SimpleNamespace(id="org/name", revision=None), subfolder="sub/")
    )
    assert remedy.splitlines()[1:] == [
        "  hf download org/name --include 'sub/*' --local-dir name-sub",
        "  python convert_hf_to_gguf.py name-sub/sub --outtype q8_0 --outfile ./name-sub-Q8_0.gguf",
    ]


@pytest.mark.slow
def test_the_command_for_another_architecture_converts_it(llama_sources, tmp_path):
    model = tiny_models.target(
        architectures=["MiniCPMForCausalLM"],
        model_type="minicpm",
        vocab_size=SENTENCEPIECE_VOCABULARY,
        scale_emb=12,
        scale_depth=1.4,
        dim_model_base=256,
    )
    save_sentencepiece(folder := model.save(tmp_path / "it's a model"))
    with pytest.raises(Eagle3Error, match=r"MiniCPMForCausalLM.*Gemma 3 and Phi-3 convert") as caught:
        convert_target(folder, tmp_path / "model.gguf")
    _, script, *arguments = shlex.split(str(caught.value).splitlines()[-1])
    subprocess.run([sys.executable, llama_sources / script, *arguments], cwd=tmp_path, check=True)
    assert read_header(tmp_path / "it's a model-Q8_0.gguf").architecture == "minicpm"
