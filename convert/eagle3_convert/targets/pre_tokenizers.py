"""Finds llama.cpp's name for the way in which a byte-level BPE tokenizer splits text."""

from typing import Any

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORDS = _CONTRACTIONS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_CASED_WORDS = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
)
_REST_WITH_SLASHES = r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_TEKKEN = "|".join([*_CASED_WORDS, r"\p{N}"]) + _REST_WITH_SLASHES
_GPT_4O = "".join(f"{word}{_CONTRACTIONS}?|" for word in _CASED_WORDS) + r"\p{N}{1,3}" + _REST_WITH_SLASHES
_DEEPSEEK_SPLITS = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
)
# llama.cpp has its splitting rules built in, by name. These are the steps that each name stands for.
_NAMES = {
    ("bytes with GPT-2's pattern",): "gpt-2",
    ("single digits", "bytes with GPT-2's pattern"): "smollm",
    (_WORDS + r"\p{N}{1,3}" + _REST, "bytes"): "llama-bpe",
    (_WORDS + r"\p{N}" + _REST, "bytes"): "qwen2",
    (_TEKKEN, "bytes"): "tekken",
    (_GPT_4O, "bytes"): "gpt-4o",
    (*_DEEPSEEK_SPLITS, "bytes"): "deepseek-v3",
}
# llama.cpp's converter has other names for those steps in some vocabularies, which their merge counts mark.
_STARCODER_MERGES, _CL100K_MERGES = 48891, 100000  # Granite 3 has the first vocabulary, and Phi-4 the second.
_NAMES_BY_VOCABULARY = {
    ("gpt-2", _STARCODER_MERGES): "refact",
    ("smollm", _STARCODER_MERGES): "refact",
    ("llama-bpe", _CL100K_MERGES): "dbrx",
}


def steps_of(component: dict[str, Any] | None, list_key: str) -> list[dict[str, Any]]:
    """Returns the steps of a tokenizer's component, which may be absent, one step, or a sequence."""
    return list(component.get(list_key, [component])) if component else []


def normalizers_of(tokenizer: dict[str, Any]) -> set[str]:
    return {step["type"] for step in steps_of(tokenizer.get("normalizer"), "normalizers")}


def pre_tokenizer_name(tokenizer: dict[str, Any], *, adds_bos: bool) -> str | None:
    """Returns llama.cpp's name for a tokenizer.json's pre-tokenizer, or None if it is not supported."""
    model = tokenizer["model"]
    if model.get("type", "BPE") != "BPE" or model.get("byte_fallback") or normalizers_of(tokenizer) - {"NFC"}:
        return None
    steps = steps_of(tokenizer.get("pre_tokenizer"), "pretokenizers")
    if (name := _NAMES.get(tuple(map(_describe_step, steps)))) is None:
        return None
    name = _NAMES_BY_VOCABULARY.get((name, len(model["merges"])), name)
    # The name llama-bpe also implies a BOS token, which SmolLM3 does not add.
    return "smaug-bpe" if name == "llama-bpe" and not adds_bos else name


def _describe_step(step: dict[str, Any]) -> str:
    if step["type"] == "ByteLevel" and not step.get("add_prefix_space"):
        return "bytes with GPT-2's pattern" if step.get("use_regex", True) else "bytes"
    if step["type"] == "Digits" and step.get("individual_digits"):
        return "single digits"
    if step["type"] == "Split":
        pattern = str(step["pattern"].get("Regex")).replace("\r", r"\r").replace("\n", r"\n")
        behaviour = (step.get("behavior"), bool(step.get("invert")))
        # Keeping only the matches is the same as isolating them, where the pattern matches all text.
        matches_all = pattern.endswith((_REST, _REST_WITH_SLASHES))
        if behaviour == ("Isolated", False) or (behaviour == ("Removed", True) and matches_all):
            return pattern
    return "unknown"
