"""Gemma 4's assistant converts as llama.cpp converts it, and its variants are refused by name."""

import copy

import numpy as np
import pytest

from eagle3_convert import Eagle3Error, Overrides, convert_drafter
from eagle3_convert.inspection import inspect
from eagle3_gguf import Engine
from tests.convert.test_against_llama_cpp import assert_same, their_conversion
from tests.support import tiny_assistants
from tests.support.generation import greedy
from tests.support.gguf_files import arithmetic_of, edit_gguf
from tests.support.tiny_models import VOCABULARY

FULL_ROPE = {"rope_type": "proportional", "rope_theta": 1e4}


def tokenizer_files():
    """Returns a tokenizer of Gemma's kind, which spells unknown characters as bytes."""
    special = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>"]
    tokens = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *"abcdefghijklmnopqrstuvwxy\u2581", "th"]
    assert len(tokens) == VOCABULARY
    switches = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    model = {"type": "BPE", "byte_fallback": True, "merges": ["t h"]}
    tokenizer = {
        "added_tokens": [{"id": id, "content": text, **switches} for id, text in enumerate(special)],
        "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}]},
        "model": model | {"vocab": {token: id for id, token in enumerate(tokens)}},
    }
    settings = {"tokenizer_class": "GemmaTokenizer", "bos_token": "<bos>", "eos_token": "<eos>"}
    return {"tokenizer.json": tokenizer, "tokenizer_config.json": settings}


def with_shortlist(checkpoint):
    checkpoint.config |= {"use_ordered_embeddings": True, "num_centroids": 8}
    checkpoint.tensors |= {
        "masked_embedding.centroids.weight": np.ones((8, tiny_assistants.ASSISTANT_WIDTH), np.float32),
        "masked_embedding.token_ordering": np.arange(VOCABULARY),
    }
    return checkpoint


@pytest.mark.slow
def test_it_equals_llama_cpps_conversion_which_runs_too(gemma, llama_sources, tmp_path):
    target, assistant = copy.copy(gemma.model), with_shortlist(tiny_assistants.assistant(gemma.model))
    target.other_files = assistant.other_files = tokenizer_files()
    theirs = {
        name: their_conversion(llama_sources, each.save(tmp_path / name), tmp_path / f"{name}.gguf", "q8_0")
        for name, each in (("target", target), ("assistant", assistant))
    }
    convert_drafter(tmp_path / "assistant", theirs["target"], tmp_path / "ours.gguf", "q8_0")
    assert_same(tmp_path / "ours.gguf", theirs["assistant"])
    with Engine(*theirs.values(), threads=1, chain=3) as engine:
        assert greedy(engine, [2, 70, 80]).stats.draft_n_accepted > 10


def test_the_newer_config_layout_and_the_unified_class_give_the_same_file(gemma, tmp_path):
    checkpoint = with_shortlist(tiny_assistants.assistant(gemma.model))
    checkpoint.config["architectures"] = ["Gemma4UnifiedAssistantForCausalLM"]
    text = checkpoint.config["text_config"]
    own = {
        "head_dim": text.pop("global_head_dim"),
        "num_key_value_heads": text.pop("num_global_key_value_heads"),
    }
    text |= {"per_layer_config": {"02": own}, "num_kv_shared_layers": 0}
    convert_drafter(checkpoint.save(tmp_path / "new"), gemma.target, tmp_path / "new.gguf", "f32")
    assert arithmetic_of(tmp_path / "new.gguf") == arithmetic_of(gemma.assistant)


@pytest.mark.parametrize(
    ("key", "value", "phrase"),
    [
        ("hidden_activation", "silu", "hidden_activation"),
        ("enable_moe_block", True, "enable_moe_block"),
        ("tie_word_embeddings", False, "tie_word_embeddings"),
        ("num_kv_shared_layers", 2, "num_kv_shared_layers"),
        ("layer_types", ["full_attention"] * 3, "layer_types"),
        ("layer_types", [[], {}, 3], "layer_types"),
        ("per_layer_config", {"2": {"sliding_window": 4}}, "per_layer_config"),
        ("rope_parameters", {"full_attention": FULL_ROPE | {"rope_type": "yarn"}}, "rope_type"),
        ("rope_parameters", {"full_attention": FULL_ROPE | {"factor": 2.0}}, "rope_parameters"),
        ("global_head_dim", 1 << 30, "global_head_dim"),
        ("hidden_size", 64, "differ from hidden_size"),
        ("num_key_value_heads", 4, "another target"),
        ("vocab_size", 300, "another target"),
    ],
)
def test_a_variant_is_refused(gemma, tmp_path, key, value, phrase):
    checkpoint = tiny_assistants.assistant(gemma.model)
    checkpoint.config["text_config"][key] = value
    with pytest.raises(Eagle3Error, match=phrase):
        convert_drafter(checkpoint.save(tmp_path / "variant"), gemma.target, tmp_path / "out.gguf")
    assert not (tmp_path / "out.gguf").exists()


def test_only_an_unknown_setting_is_named_in_a_warning(gemma, tmp_path, caplog):
    checkpoint = tiny_assistants.assistant(gemma.model)
    checkpoint.config["text_config"]["query_gain"] = 2
    convert_drafter(checkpoint.save(tmp_path / "variant"), gemma.target, tmp_path / "out.gguf")
    assert 'ignores: "query_gain": 2. ' in caplog.text


def test_another_target_and_overrides_are_refused(tiny, gemma, tmp_path):
    pattern = {"gemma4.attention.sliding_window_pattern": [True, False, True, False, False, False]}
    for target, overrides, phrase in (
        (tiny.target, Overrides(), "drafts for Gemma 4"),
        (edit_gguf(gemma.target, tmp_path / "t.gguf", pattern), Overrides(), "does not end in a sliding"),
        (gemma.target, Overrides(rope_base=1e4), "--rope-base does not apply"),
    ):
        with pytest.raises(Eagle3Error, match=phrase):
            convert_drafter(gemma.assistant_folder, target, tmp_path / "out.gguf", overrides=overrides)


def test_inspect_describes_its_checkpoint_as_its_gguf(gemma):
    checkpoint, gguf = inspect(gemma.assistant_folder), inspect(gemma.assistant, gemma.target)
    assert (gguf["role"], gguf["method"], gguf["target_hidden_size"]) == ("drafter", "Gemma 4 assistant", 64)
    differing = {key for key in gguf if checkpoint[key] != gguf[key]}
    assert differing == {"name", "format", "architecture", "parameters", "bytes"}
    assert checkpoint["converts"]
