"""Converts a checkpoint's tokenizer and chat templates to GGUF metadata."""

from typing import Any

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.files.inputs import MAX_TEXT_BYTES, MIB, read_json_object, read_text
from eagle3_convert.readers.gguf_header import MAX_ARRAY_LENGTH, Metadata
from eagle3_convert.readers.sources import Checkpoint
from eagle3_convert.targets.pre_tokenizers import normalizers_of, pre_tokenizer_name, steps_of
from eagle3_convert.targets.remedy import pass_a_gguf
from eagle3_convert.targets.vocabularies import (
    SENTENCEPIECE_FILE,
    AddedTokens,
    bpe_vocabulary,
    sentencepiece_vocabulary,
)
from eagle3_convert.writers import metadata

MAX_TOKENIZER_BYTES = 128 * MIB

# The misspelling of "seperator" is llama.cpp's.
_SPECIAL_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "sep": "seperator", "pad": "padding"}


def read_tokenizer(checkpoint: Checkpoint, vocabulary_size: int) -> Metadata:
    """Returns the `tokenizer.*` metadata for a checkpoint, including its chat templates."""
    if not checkpoint.has("tokenizer.json") and not checkpoint.has(SENTENCEPIECE_FILE):
        raise checkpoint.lacks(
            f"{checkpoint.argument} has no tokenizer.json or {SENTENCEPIECE_FILE}. {pass_a_gguf(checkpoint)}"
        )
    if vocabulary_size > MAX_ARRAY_LENGTH:
        raise checkpoint.config.invalid("vocab_size", f"at most {MAX_ARRAY_LENGTH}")
    tokenizer = _read_if_present(checkpoint, "tokenizer.json", MAX_TOKENIZER_BYTES)
    settings = _read_if_present(checkpoint, "tokenizer_config.json")
    try:
        configured = {int(id): token for id, token in (settings.get("added_tokens_decoder") or {}).items()}
        added = configured | {token["id"]: token for token in tokenizer.get("added_tokens") or ()}
        switches = _switches(tokenizer, settings)
        name = (
            pre_tokenizer_name(tokenizer, adds_bos=bool(switches.get("add_bos_token"))) if tokenizer else None
        )
        if name:
            vocabulary = bpe_vocabulary(tokenizer["model"], name, added, vocabulary_size)
        else:
            _require_sentencepiece(checkpoint, tokenizer)
            vocabulary = sentencepiece_vocabulary(checkpoint, added, configured, vocabulary_size)
            vocabulary |= _space_prefix(tokenizer, settings)
        return {
            **vocabulary,
            **_special_ids(checkpoint, settings, added, vocabulary_size),
            **{f"tokenizer.ggml.{key}": metadata.flag(on) for key, on in switches.items()},
            **_chat_templates(checkpoint, settings),
        }
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise Eagle3Error(
            f"The tokenizer files of {checkpoint.argument} are malformed ({error!r}). Download them again."
        ) from error


def _read_if_present(checkpoint: Checkpoint, name: str, limit: int = MAX_TEXT_BYTES) -> dict[str, Any]:
    return read_json_object(checkpoint.fetch(name), limit) if checkpoint.has(name) else {}


def _require_sentencepiece(checkpoint: Checkpoint, tokenizer: dict[str, Any]) -> None:
    """Refuses a tokenizer that is not SentencePiece, or whose tokenizer.model is missing."""
    if checkpoint.has("tokenizer.json") and not tokenizer["model"].get("byte_fallback"):
        raise Eagle3Error(
            f"The tokenizer of {checkpoint.argument} is neither SentencePiece nor a byte-level BPE that we "
            f"know. {pass_a_gguf(checkpoint)}"
        )
    if not checkpoint.has(SENTENCEPIECE_FILE):
        raise checkpoint.lacks(
            f"{checkpoint.argument} has a SentencePiece tokenizer but no {SENTENCEPIECE_FILE}, with the "
            "scores that llama.cpp needs. Copy that file from the base model into the checkpoint's folder."
        )


def _space_prefix(tokenizer: dict[str, Any], settings: dict[str, Any]) -> Metadata:
    """Returns what the JSON files say of the space before a text, which outranks the SentencePiece model."""
    values = {}
    if isinstance(is_added := settings.get("add_prefix_space"), bool):
        values["tokenizer.ggml.add_space_prefix"] = metadata.flag(is_added)
    for step in steps_of(tokenizer.get("pre_tokenizer"), "pretokenizers"):
        if step.get("prepend_scheme") in ("never", "first", "always"):
            values["tokenizer.ggml.metaspace.prepend_scheme"] = metadata.text(step["prepend_scheme"])
    return values


def _special_text(settings: dict[str, Any], role: str) -> Any:
    token = settings.get(f"{role}_token")
    return token.get("content") if isinstance(token, dict) else token


def _special_ids(checkpoint: Checkpoint, settings: dict[str, Any], added: AddedTokens, size: int) -> Metadata:
    ids = {token["content"]: id for id, token in added.items()}
    config = checkpoint.config.overlaid("text_config")
    values = {}
    for role, key in _SPECIAL_ROLES.items():
        id = ids.get(_special_text(settings, role), config.get(f"{role}_token_id"))
        if type(id) is int and 0 <= id < size:
            values[f"tokenizer.ggml.{key}_token_id"] = metadata.count(id)
    return values


def _switches(tokenizer: dict[str, Any], settings: dict[str, Any]) -> dict[str, bool]:
    """Returns the tokenizer's boolean settings. For one left out, llama.cpp goes by the pre-tokenizer."""
    processed: dict[str, bool] = {}
    for step in steps_of(tokenizer.get("post_processor"), "processors"):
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
        "normalizer.nfc": "NFC" in normalizers_of(tokenizer) or None,
    }
    return {key: on for key, on in switches.items() if isinstance(on, bool)}


def _chat_templates(checkpoint: Checkpoint, settings: dict[str, Any]) -> Metadata:
    templates = settings.get("chat_template")
    if checkpoint.has("chat_template.jinja"):
        templates = read_text(checkpoint.fetch("chat_template.jinja"))
    elif checkpoint.has("chat_template.json"):  # Multimodal checkpoints have this.
        templates = read_json_object(checkpoint.fetch("chat_template.json")).get("chat_template")
    if isinstance(templates, str):
        templates = [{"name": "default", "template": templates}]
    return {
        f"tokenizer.chat_template.{entry['name']}".removesuffix(".default"): metadata.text(entry["template"])
        for entry in templates or ()
    }
