"""Translates the arguments of llama-cpp-python's constructor into `Engine`'s."""

import logging
import os
from collections.abc import Collection, Mapping
from typing import Any

from eagle3_gguf.api.llama_cpp_python.errors import ArgumentError
from eagle3_gguf.config.device_flags import MAX_DEVICES
from eagle3_gguf.config.limits import CACHE_TYPES, MAX_CONTEXT, MAX_INT32, MAX_THREADS, check_range
from eagle3_gguf.process.library import lib

_CONTEXT_STEP = 256  # llama.cpp rounds a context's size up to a multiple of this.
# These arguments are refused unless they have their defaults, each with its reason and a remedy.
_REFUSED = {
    "embedding pooling_type attention_type": "this class only generates text. Use llama_cpp.Llama to embed",
    "lora_path lora_base lora_scale": "LoRA adapters are not loaded. Merge yours with llama-export-lora",
    "rope_scaling_type rope_freq_base rope_freq_scale yarn_ext_factor yarn_attn_factor yarn_beta_fast "
    "yarn_beta_slow yarn_orig_ctx": "the model's own RoPE is used. Leave it out",
    "kv_overrides": "the GGUF's own metadata is used. Change it with gguf-set-metadata",
    "vocab_only": "the weights are always loaded. Leave it out, or tokenize with llama_cpp.Llama",
    "tokenizer": "the GGUF's own tokenizer is used. Leave it out",
    "spm_infill": "completions take no suffix. Use the server's /infill",
}
# These tune llama-cpp-python, and change no answer. They are ignored with a warning.
_IGNORED = ("use_mmap", "use_mlock", "n_threads_batch", "numa", "offload_kqv", "op_offload", "swa_full")

logger = logging.getLogger(__name__)


def _cache_type(name: str, number: int | None) -> str | None:
    names = {value: key for key, value in CACHE_TYPES.items()}
    if number is not None and number not in names:
        choices = ", ".join(f"{value} ({key})" for key, value in CACHE_TYPES.items())
        raise ArgumentError(f"{name} is {number!r}. Give one of {choices}.")
    return None if number is None else names[number]


def _draft(draft_model: object) -> object:
    """Returns `Engine`'s `draft`. Our own lookup is always on, so asking for theirs changes nothing."""
    if draft_model is None or isinstance(draft_model, str | os.PathLike):
        return draft_model
    if type(draft_model) is lib.llama_speculative.LlamaPromptLookupDecoding:
        return None
    raise ArgumentError(
        f"draft_model is a {type(draft_model).__name__}, which is not supported. Give "
        "LlamaPromptLookupDecoding, or the path or Hugging Face id of a drafter."
    )


def _tensor_split(given: Mapping[str, Any]) -> object:
    if given["split_mode"] not in (lib.LLAMA_SPLIT_MODE_NONE, lib.LLAMA_SPLIT_MODE_LAYER):
        raise ArgumentError(f"split_mode {given['split_mode']!r} is not supported. Give 0, or 1 for layers.")
    if not given["n_gpu_layers"]:
        return None
    if given["split_mode"] == lib.LLAMA_SPLIT_MODE_LAYER:
        return given["tensor_split"]
    check_range("main_gpu", given["main_gpu"], 0, MAX_DEVICES - 1)
    return [0] * given["main_gpu"] + [1]


def engine_arguments(
    given: Mapping[str, Any], defaults: Mapping[str, Any], extra: Mapping[str, Any], ours: Collection[str]
) -> dict[str, Any]:
    """Returns the arguments of `Engine`, whose names are `ours`.

    `given` has every argument that llama-cpp-python names, and `defaults` their defaults. The `extra`
    keywords that `Engine` takes are passed on. The others are ignored, as in llama-cpp-python.
    """
    changed = [
        name
        for name, value in given.items()
        if name != "tensor_split" and value not in (None, {}, defaults[name])  # That one may be an array.
    ]
    refusals = [
        f"{name} is not supported: {why}."
        for names, why in _REFUSED.items()
        for name in names.split()
        if name in changed
    ]
    if refusals:
        raise ArgumentError(" ".join(refusals))
    check_range("n_ctx", given["n_ctx"], 0, MAX_CONTEXT)
    check_range("n_batch", given["n_batch"], 1, MAX_INT32)
    check_range("n_ubatch", given["n_ubatch"], 1, MAX_INT32)
    check_range("n_threads", given["n_threads"] or 0, -1, MAX_THREADS)
    check_range("last_n_tokens_size", given["last_n_tokens_size"], -1, MAX_CONTEXT)
    translated = {  # Each of Engine's names has the name that it comes from, and its value.
        "model": ("model_path", given["model_path"]),
        "draft": ("draft_model", _draft(given["draft_model"])),
        "ctx_size": ("n_ctx", given["n_ctx"] + -given["n_ctx"] % _CONTEXT_STEP),
        "threads": ("n_threads", given["n_threads"]),
        "batch_size": ("n_batch", min(given["n_batch"], given["n_ubatch"])),
        "n_gpu_layers": ("n_gpu_layers", given["n_gpu_layers"]),
        "tensor_split": ("tensor_split", _tensor_split(given)),
        # Our CPU kernels need flash attention, so False, which is the default, leaves the choice to us.
        "flash_attn": ("flash_attn", given["flash_attn"] or None),
        "cache_type_k": ("type_k", _cache_type("type_k", given["type_k"])),
        "cache_type_v": ("type_v", _cache_type("type_v", given["type_v"])),
    }
    for name, (source, _) in translated.items():
        if name in extra and source in changed:
            raise ArgumentError(f"{name} and {source} mean the same. Give only one of them.")
    if ignored := [name for name in changed if name in _IGNORED] + [
        each for each in extra if each not in ours
    ]:
        logger.warning("These arguments of Llama have no effect here: %s.", ", ".join(ignored))
    passed_on = {name: value for name, value in extra.items() if name in ours}
    return {name: value for name, (_, value) in translated.items()} | passed_on
