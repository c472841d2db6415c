"""Converts a byte-level BPE tokenizer.json to GGUF metadata."""

import re
from typing import Any

from gguf import TokenType

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.files.inputs import MIB, read_json_object, read_text
from eagle3_convert.readers.gguf_header import MAX_ARRAY_LENGTH, Metadata
from eagle3_convert.readers.sources import Checkpoint
from eagle3_convert.writers import metadata

MAX_TOKENIZER_BYTES = 128 * MIB
PASS_A_GGUF = "Pass a GGUF of this model instead; llama.cpp's convert_hf_to_gguf.py makes one."

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_DEEPSEEK_SPLITS = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
)
# llama.cpp has its splitting rules built in, by name. These are the steps that each name stands for.
_PRE_TOKENIZERS = {
    ("bytes with GPT-2's pattern",): "gpt-2",
    ("single digits", "bytes with GPT-2's pattern"): "smollm",
    (_WORDS + r"\p{N}{1,3}" + _REST, "bytes"): "llama-bpe",
    (_WORDS + r"\p{N}" + _REST, "bytes"): "qwen2",
    (*_DEEPSEEK_SPLITS, "bytes"): "deepseek-v3",
}
# The misspelling of "seperator" is llama.cpp's.
_SPECIAL_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "sep": "seperator", "pad": "padding"}
# llama.cpp treats these as control tokens even where the tokenizer does not.
_LOOKS_SPECIAL = re.compile("<\\|.*\\|>|<\uff5c.*\uff5c>|<unused.*>|<pad>|<mask>", re.DOTALL)


def read_tokenizer(checkpoint: Checkpoint, vocabulary_size: int) -> Metadata:
    """Returns the `tokenizer.*` metadata for a checkpoint, including its chat templates."""
    if not checkpoint.has("tokenizer.json"):
        raise checkpoint.lacks(f"{checkpoint.argument} has no tokenizer.json. {PASS_A_GGUF}")
    if vocabulary_size > MAX_ARRAY_LENGTH:
        raise checkpoint.config.invalid("vocab_size", f"at most {MAX_ARRAY_LENGTH}")
    tokenizer = read_json_object(checkpoint.fetch("tokenizer.json"), MAX_TOKENIZER_BYTES)
    name = "tokenizer_config.json"
    settings = read_json_object(checkpoint.fetch(name)) if checkpoint.has(name) else {}
    try:
        pre_tokenizer = _pre_tokenizer(tokenizer)
        if pre_tokenizer is None:
            raise Eagle3Error(
                f"The tokenizer of {checkpoint.argument} is not the byte-level BPE of Llama 3, Qwen, SmolLM, "
                f"DeepSeek or GPT-2. {PASS_A_GGUF}"
            )
        added = {int(id): token for id, token in (settings.get("added_tokens_decoder") or {}).items()}
        added |= {token["id"]: token for token in tokenizer.get("added_tokens") or ()}
        tokens, types = _tokens(tokenizer["model"]["vocab"], added, vocabulary_size)
        merges = [pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]]
        return {
            "tokenizer.ggml.model": metadata.text("gpt2"),
            "tokenizer.ggml.pre": metadata.text(pre_tokenizer),
            "tokenizer.ggml.tokens": metadata.texts(tokens),
            "tokenizer.ggml.token_type": metadata.integers(types),
            "tokenizer.ggml.merges": metadata.texts(merges),
            **_special_ids(checkpoint, settings, added, vocabulary_size),
            **_switches(tokenizer, settings),
            **_chat_templates(checkpoint, settings),
        }
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise Eagle3Error(
            f"The tokenizer files of {checkpoint.argument} are malformed ({error!r}). Download them again."
        ) from error


def _steps(component: dict[str, Any] | None, list_key: str) -> list[dict[str, Any]]:
    """Returns the steps of a tokenizer's component, which may be absent, one step, or a sequence."""
    return list(component.get(list_key, [component])) if component else []


def _describe_step(step: dict[str, Any]) -> str | None:
    if step["type"] == "ByteLevel" and not step.get("add_prefix_space"):
        return "bytes with GPT-2's pattern" if step.get("use_regex", True) else "bytes"
    if step["type"] == "Digits" and step.get("individual_digits"):
        return "single digits"
    if step["type"] == "Split" and step.get("behavior") == "Isolated" and not step.get("invert"):
        return str(step["pattern"].get("Regex")).replace("\r", r"\r").replace("\n", r"\n")
    return None


def _normalizers(tokenizer: dict[str, Any]) -> set[str]:
    return {step["type"] for step in _steps(tokenizer.get("normalizer"), "normalizers")}


def _pre_tokenizer(tokenizer: dict[str, Any]) -> str | None:
    """Returns llama.cpp's name for the pre-tokenizer, or None if the tokenizer is not supported."""
    model = tokenizer["model"]
    if model.get("type", "BPE") != "BPE" or model.get("byte_fallback") or _normalizers(tokenizer) - {"NFC"}:
        return None
    steps = _steps(tokenizer.get("pre_tokenizer"), "pretokenizers")
    return _PRE_TOKENIZERS.get(tuple(_describe_step(step) or "unknown" for step in steps))


def _tokens(vocabulary: dict[str, int], added: dict[int, Any], size: int) -> tuple[list[str], list[int]]:
    # Embedding tables are often padded past the last real token.
    tokens, types = [f"[PAD{id}]" for id in range(size)], [int(TokenType.UNUSED)] * size
    ids = [*vocabulary.values(), *added]
    if min(ids) < 0 or max(ids) >= size:
        raise ValueError(f"its ids run from {min(ids)} to {max(ids)}, but vocab_size is {size}")
    for token, id in vocabulary.items():
        tokens[id], types[id] = token, int(TokenType.NORMAL)
    for id, token in added.items():
        control = token.get("special") or _LOOKS_SPECIAL.fullmatch(token["content"])
        tokens[id], types[id] = (
            token["content"],
            int(TokenType.CONTROL if control else TokenType.USER_DEFINED),
        )
    return tokens, types


def _special_text(settings: dict[str, Any], role: str) -> Any:
    token = settings.get(f"{role}_token")
    return token.get("content") if isinstance(token, dict) else token


def _special_ids(
    checkpoint: Checkpoint, settings: dict[str, Any], added: dict[int, Any], size: int
) -> Metadata:
    ids = {token["content"]: id for id, token in added.items()}
    config = checkpoint.config.overlaid("text_config")
    values = {}
    for role, key in _SPECIAL_ROLES.items():
        id = ids.get(_special_text(settings, role), config.get(f"{role}_token_id"))
        if type(id) is int and 0 <= id < size:
            values[f"tokenizer.ggml.{key}_token_id"] = metadata.count(id)
    return values


def _switches(tokenizer: dict[str, Any], settings: dict[str, Any]) -> Metadata:
    """Returns the tokenizer's boolean settings. For one left out, llama.cpp goes by the pre-tokenizer."""
    processed: dict[str, bool] = {}
    for step in _steps(tokenizer.get("post_processor"), "processors"):
        if step["type"] == "ByteLevel":
            processed = {"add_bos_token": False, "add_eos_token": False} | processed
        if step["type"] == "TemplateProcessing":
            for role, end in (("bos", step["single"][0]), ("eos", step["single"][-1])):
                if token := end.get("SpecialToken"):
                    processed[f"add_{role}_token"] = _special_text(settings, role) in (token["id"], None)
    switches = {
        "add_bos_token": settings.get("add_bos_token"),
        "add_eos_token": settings.get("add_eos_token"),
        **processed,  # What the post-processor does outranks what the settings say.
        "clean_spaces": settings.get("clean_up_tokenization_spaces"),
        "normalizer.nfc": "NFC" in _normalizers(tokenizer) or None,
    }
    return {
        f"tokenizer.ggml.{key}": metadata.flag(on) for key, on in switches.items() if isinstance(on, bool)
    }


def _chat_templates(checkpoint: Checkpoint, settings: dict[str, Any]) -> Metadata:
    templates = settings.get("chat_template")
    if checkpoint.has("chat_template.jinja"):
        templates = read_text(checkpoint.fetch("chat_template.jinja"))
    if isinstance(templates, str):
        templates = [{"name": "default", "template": templates}]
    return {
        f"tokenizer.chat_template.{entry['name']}".removesuffix(".default"): metadata.text(entry["template"])
        for entry in templates or ()
    }
