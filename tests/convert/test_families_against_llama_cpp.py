"""Each family of targets converts to the tensors and metadata that llama.cpp's own converter writes."""

import json

import pytest
from tokenizers import pre_tokenizers

from eagle3_convert import convert_target
from eagle3_convert.readers.gguf_header import read_header
from tests.convert.test_against_llama_cpp import assert_same, real_tokenizer, their_conversion
from tests.support.tiny_families import SENTENCEPIECE_VOCABULARY, save_family, save_sentencepiece

pytestmark = pytest.mark.slow

SAMPLING = {"top_k": 20, "top_p": 0.8, "min_p": 0.05, "temperature": 0.7, "repetition_penalty": 1.1}


def assert_converts_alike(llama_sources, folder, outtype):
    (folder / "generation_config.json").write_text(json.dumps(SAMPLING))
    convert_target(folder, ours := folder.with_name("ours.gguf"), outtype)
    theirs = their_conversion(llama_sources, folder, folder.with_name("theirs.gguf"), outtype)
    assert_same(ours, theirs)
    our_header, their_header = read_header(ours), read_header(theirs)
    sampling = [key for key in their_header.metadata if key.startswith("general.sampling.")]
    assert len(sampling) == len(SAMPLING)
    assert [our_header.metadata[key] for key in sampling] == [their_header.metadata[key] for key in sampling]
    if our_header.text("tokenizer.ggml.model") == "llama":
        key = "tokenizer.ggml.add_space_prefix"
        assert our_header.get(key) == their_header.get(key, True)


@pytest.mark.parametrize(
    ("name", "outtype"),
    [
        ("mistral", "q8_0"),
        ("gemma3", "f16"),
        ("gemma3 multimodal", "q8_0"),
        ("phi3", "bf16"),
        ("phi3 long", "q8_0"),
    ],
)
def test_with_sentencepiece(llama_sources, tmp_path, name, outtype):
    folder = save_family(name, tmp_path / "model", "bfloat16", vocab_size=SENTENCEPIECE_VOCABULARY)
    save_sentencepiece(folder, like_gemma="gemma" in name)
    assert_converts_alike(llama_sources, folder, outtype)


@pytest.mark.parametrize(
    ("name", "vocabulary", "digits", "added_from", "size", "outtype"),
    [
        ("smollm3", "llama-bpe", "{1,3}", 128000, 128256, "q8_0"),
        ("qwen2", "qwen2", "", 151643, 151936, "f16"),
        ("granite", "refact", None, 49152, 49216, "bf16"),
        ("shared expert", "refact", None, 49152, 49216, "q8_0"),
    ],
)
def test_with_a_real_byte_level_vocabulary(
    llama_sources, tmp_path, name, vocabulary, digits, added_from, size, outtype
):
    folder = save_family(name, tmp_path / "model", "bfloat16", vocab_size=size)
    tokenizer = real_tokenizer(
        llama_sources / f"models/ggml-vocab-{vocabulary}.gguf", digits or "", added_from
    )
    if digits is None:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
    assert_converts_alike(llama_sources, folder, outtype)
