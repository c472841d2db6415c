"""Our conversions equal those of llama.cpp's own converter, from the pinned source release."""

import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from huggingface_hub import snapshot_download
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from eagle3_convert import convert_drafter, convert_target
from eagle3_convert.readers.gguf_header import read_header
from eagle3_convert.targets.facts import TAPPED_ARCHITECTURES
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.models.defaults import TARGET_OF_LONE_DRAFTER
from tests.support import tiny_models
from tests.support.block_drafters import BUILDERS

ADD_BOS = "tokenizer.ggml.add_bos_token"
# llama.cpp's converter also writes these. They restate a default, or play no part in running the model.
OPTIONAL_KEYS = (
    ADD_BOS,
    "general.",
    "tokenizer.ggml.add_space_prefix",
    "tokenizer.ggml.add_sep_token",
    "eagle3.norm_before_fc",
)
SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}%s"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def their_conversion(llama_sources, folder, output, outtype, *options):
    script = llama_sources / "convert_hf_to_gguf.py"
    command = [sys.executable, script, folder, "--outfile", output, "--outtype", outtype, *options]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return output


def assert_same(ours, theirs):
    our_header, their_header = read_header(ours), read_header(theirs)
    for key, entry in their_header.metadata.items():
        if not key.startswith(OPTIONAL_KEYS):
            same = (
                our_header.get(key) == entry.value
            )  # outside the assert, which would diff whole vocabularies
            assert same, key
    assert our_header.get(ADD_BOS, False) == their_header.get(ADD_BOS, False)
    assert our_header.architecture == their_header.architecture
    assert our_header.tensors.keys() == their_header.tensors.keys()
    our_bytes, their_bytes = np.memmap(ours, mode="r"), np.memmap(theirs, mode="r")
    for name, their in their_header.tensors.items():
        our = our_header.tensors[name]
        assert (our.shape, our.type) == (their.shape, their.type), name
        assert np.array_equal(our_bytes[our.offset : our.end], their_bytes[their.offset : their.end]), name


@pytest.fixture(scope="module")
def smollm_folder():
    return snapshot_download(
        TARGET_OF_LONE_DRAFTER, allow_patterns=["*.json", "merges.txt", "model.safetensors"]
    )


@pytest.mark.slow
def test_smollm2(llama_sources, smollm, smollm_folder, tmp_path):
    theirs = their_conversion(llama_sources, smollm_folder, tmp_path / "theirs.gguf", "q8_0")
    assert_same(smollm.model_path, theirs)
    text = "<|im_start|>user\nIt's 1234.5 °C  in 東京 🦙\r\n\n\tok<|im_end|>"
    with LlamaModel(theirs) as model:
        expected = Tokenizer.from_file(f"{smollm_folder}/tokenizer.json").encode(text).ids
        assert smollm.tokenize(text, raw=True) == model.tokenize(text) == expected


def test_a_drafter(llama_sources, smollm_folder, tmp_path):
    sizes = tiny_models.Checkpoint({"hidden_size": 576, "vocab_size": 49152}, {})
    folder = tiny_models.drafter(sizes, norm_before_residual=True).save(tmp_path / "drafter")
    convert_drafter(folder, smollm_folder, tmp_path / "ours.gguf")
    theirs = their_conversion(
        llama_sources, folder, tmp_path / "theirs.gguf", "q8_0", "--target-model-dir", smollm_folder
    )
    assert_same(tmp_path / "ours.gguf", theirs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "outtype"),
    [("sliding", "f16"), ("dspark", "q8_0"), ("speculators", "bf16"), ("v4", "q8_0"), ("v4.1", "q8_0")],
)
def test_a_block_drafter(llama_sources, smollm_folder, tmp_path, kind, outtype):
    # Their converter takes only tokenizers that it knows.
    model = tiny_models.target(vocab_size=49152)
    target = tmp_path / "target"
    target.mkdir()
    (target / "config.json").write_text(json.dumps(model.config))
    folder = BUILDERS[kind](model).save(tmp_path / "drafter")
    for place in (target, folder):
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(f"{smollm_folder}/{name}", place / name)
    options = ["--dspark", "--target-model-dir", folder] if "v4" in kind else ["--target-model-dir", target]
    theirs = their_conversion(llama_sources, folder, tmp_path / "theirs.gguf", outtype, *options)
    convert_drafter(folder, options[-1], tmp_path / "ours.gguf", outtype)
    assert_same(tmp_path / "ours.gguf", theirs)


def real_tokenizer(vocabulary_file, digits, added_from):
    """The release ships these vocabularies as GGUF, so the gated or large originals are not needed."""
    header = read_header(vocabulary_file)
    tokens, merges = (
        [item.decode() for item in header.get(f"tokenizer.ggml.{key}")] for key in ("tokens", "merges")
    )
    vocabulary = {token: id for id, token in enumerate(tokens[:added_from])}
    tokenizer = Tokenizer(
        models.BPE(vocabulary, [tuple(m.split(" ")) for m in merges], ignore_merges=bool(digits))
    )
    split = pre_tokenizers.Split(Regex(SPLIT % digits), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([token for token in tokens[added_from:] if token.startswith("<|")])
    return tokenizer


def llama3(vocabulary_file):
    scaling = {"rope_type": "llama3", "factor": 32.0, "original_max_position_embeddings": 8192}
    scaling |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    model = tiny_models.target(vocab_size=128256, num_hidden_layers=2, rope_theta=5e5, rope_scaling=scaling)
    tokenizer, bos = real_tokenizer(vocabulary_file, "{1,3}", 128000), "<|begin_of_text|>"
    template = processors.TemplateProcessing(single=f"{bos} $A", special_tokens=[(bos, 128000)])
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(trim_offsets=False), template])
    return model, tokenizer, {"bos_token": bos, "eos_token": "<|eot_id|>", "chat_template": "{{ bos_token }}"}


def qwen3(vocabulary_file):
    model = tiny_models.target(
        qwen3=True, vocab_size=151936, num_hidden_layers=2, tie_word_embeddings=True, bos_token_id=151643
    )
    tokenizer = real_tokenizer(vocabulary_file, "", 151643)
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in ("<think>", "<|fim_prefix|>")])
    return model, tokenizer, {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>", "add_bos_token": False}


@pytest.mark.parametrize(
    ("make", "vocabulary", "outtype"), [(llama3, "llama-bpe", "f16"), (qwen3, "qwen2", "bf16")]
)
@pytest.mark.slow
def test_other_families_with_their_real_vocabularies(llama_sources, tmp_path, make, vocabulary, outtype):
    vocabulary_file = llama_sources / f"models/ggml-vocab-{vocabulary}.gguf"
    model, tokenizer, settings = make(vocabulary_file)
    model.other_files = {"tokenizer_config.json": settings | {"tokenizer_class": "PreTrainedTokenizerFast"}}
    tokenizer.save(str(model.save(tmp_path / "model") / "tokenizer.json"))
    convert_target(tmp_path / "model", tmp_path / "ours.gguf", outtype)
    theirs = their_conversion(llama_sources, tmp_path / "model", tmp_path / "theirs.gguf", outtype)
    assert_same(tmp_path / "ours.gguf", theirs)

    texts = vocabulary_file.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    answers = vocabulary_file.with_suffix(".gguf.out").read_text("utf-8").splitlines()
    assert len(answers) > 40
    with LlamaModel(tmp_path / "ours.gguf") as ours:
        start = [128000] if make is llama3 else []
        for text, answer in zip(texts, answers, strict=False):
            assert ours.tokenize(text) == start + [int(token) for token in answer.split()]


def test_every_architecture_that_we_tap_fills_its_taps(llama_sources):
    """Either in its own graph, or in one that it takes from another architecture."""
    source = llama_sources / "src"
    constants = {
        name: constant
        for constant, name in re.findall(
            r'\{ (LLM_ARCH_\w+),\s+"([^"]+)"', (source / "llama-arch.cpp").read_text("utf-8")
        )
    }
    classes = dict(
        re.findall(
            r"case (LLM_ARCH_\w+):\s+return new (llama_model_\w+)",
            (source / "llama-model.cpp").read_text("utf-8"),
        )
    )
    declarations = (source / "models/models.h").read_text("utf-8")
    tapping = {
        name
        for path in (source / "models").glob("*.cpp")
        if "t_layer_inp" in (text := path.read_text("utf-8"))
        for name in re.findall(r"(llama_model_\w+)::build_arch_graph", text)
    }

    def taps(architecture):
        name = classes[constants[architecture]]
        body = re.search(rf"struct {name} :.*?\n\}};", declarations, re.DOTALL)[0]
        return bool({name, *re.findall(r"using graph = (llama_model_\w+)::graph", body)} & tapping)

    assert [architecture for architecture in sorted(TAPPED_ARCHITECTURES) if not taps(architecture)] == []
    assert not any(map(taps, ["qwen2", "gemma3", "phi3"]))
