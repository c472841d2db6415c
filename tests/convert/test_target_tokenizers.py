"""A converted tokenizer splits text as the checkpoint's own does, and a damaged one is refused."""

import json
import random

import pytest
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers

from eagle3_convert import Eagle3Error, convert_target
from eagle3_convert.readers.sources import locate
from eagle3_convert.targets.tokenizer import read_tokenizer
from eagle3_gguf.llama.model import LlamaModel
from tests.support import tiny_models
from tests.support.tiny_families import PIECES, SENTENCEPIECE_VOCABULARY, save_sentencepiece

TEXTS = ("the sea is  on  a stone", " It's 12345 °C in 東京 🦙\n\n\tok", "camelCase HTTPServer's a./\n/b  7")
# These are the patterns in the tokenizers of SmolLM3, Mistral NeMo and Phi-4-mini.
PATTERNS = {
    "smaug-bpe": r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+",
    "tekken": r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    "gpt-4o": r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+"
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
}


@pytest.fixture
def folder(tmp_path):
    return tiny_models.target(num_hidden_layers=1, vocab_size=SENTENCEPIECE_VOCABULARY).save(
        tmp_path / "model"
    )


def converted(folder):
    convert_target(folder, folder / "model.gguf")
    return LlamaModel(folder / "model.gguf")


@pytest.mark.parametrize("name", PATTERNS)
def test_a_pattern_gets_the_name_under_which_llama_cpp_splits_alike(folder, name):
    # The merges are learnt from unsplit text, so any other split gives other tokens.
    tokenizer, as_bytes = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel(False, use_regex=False)
    tokenizer.pre_tokenizer = as_bytes
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(TEXTS, trainers.BpeTrainer(vocab_size=PIECES, initial_alphabet=alphabet))
    behaviour = ("removed", True) if name == "gpt-4o" else ("isolated", False)
    split = pre_tokenizers.Split(Regex(PATTERNS[name]), *behaviour)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, as_bytes])
    tokenizer.save(str(folder / "tokenizer.json"))
    with converted(folder) as model:
        assert model.header.text("tokenizer.ggml.pre") == name
        for text in TEXTS:
            assert model.tokenize(text, add_special=name != "tekken") == tokenizer.encode(text).ids


@pytest.mark.parametrize("like_gemma", [False, True])
def test_sentencepiece(folder, like_gemma):
    processor = save_sentencepiece(folder, like_gemma=like_gemma)
    with converted(folder) as model:
        for text in TEXTS:
            assert model.tokenize(text) == processor.encode(text, add_bos=True)
        assert model.tokenize("<|end|><tool><only here>") == [1, PIECES, PIECES + 1, PIECES + 2]
        assert model.ends_answer(PIECES)


def test_added_tokens_that_only_tokenizer_json_lists_are_kept(folder):
    save_sentencepiece(folder)
    (folder / "added_tokens.json").unlink()
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>"}))
    with converted(folder) as model:
        assert model.tokenize("<|end|><tool></s>") == [1, PIECES, PIECES + 1, 2]


def test_a_byte_level_tokenizer_json_outranks_a_tokenizer_model(folder):
    (folder / "tokenizer.model").write_text("IQ== 0\n")  # Llama 3's is in tiktoken's format.
    assert read_tokenizer(locate(folder), PIECES)["tokenizer.ggml.model"].value == b"gpt2"


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        (None, "Copy that file from the base model"),
        (b"", "not a SentencePiece model"),
        (b"IQ== 0\n", "not a SentencePiece model"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        pytest.param(bytes(33 << 20), "32 MiB", id="large"),
    ],
)
def test_a_missing_or_wrong_tokenizer_model(folder, content, phrase):
    save_sentencepiece(folder)
    (folder / "tokenizer.model").unlink()
    if content is not None:
        (folder / "tokenizer.model").write_bytes(content)
    with pytest.raises(Eagle3Error, match=phrase):
        converted(folder)


def test_a_tokenizer_model_with_more_tokens_than_the_embedding(folder):
    save_sentencepiece(folder)
    with pytest.raises(Eagle3Error, match=f"has {PIECES} tokens, but vocab_size is 300"):
        read_tokenizer(locate(folder), 300)


def test_a_damaged_tokenizer_model_is_read_or_refused(folder):
    save_sentencepiece(folder)
    whole, generator, refusals = (folder / "tokenizer.model").read_bytes(), random.Random(0), 0
    for _ in range(trials := 200):
        damaged = bytearray(whole)
        damaged[generator.randrange(len(whole))] = generator.randrange(256)
        (folder / "tokenizer.model").write_bytes(damaged)
        try:
            read_tokenizer(locate(folder), SENTENCEPIECE_VOCABULARY)
        except Eagle3Error:
            refusals += 1
    assert 0 < refusals < trials
