"""Loads a GGUF with llama.cpp, and answers questions about its sizes and its vocabulary."""

import ctypes
import os
from collections import Counter
from contextlib import AbstractContextManager, nullcontext
from enum import IntEnum
from functools import cached_property
from pathlib import Path

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.readers.gguf_header import GgufHeader, read_header
from eagle3_convert.readers.gguf_rows import EMBEDDING
from eagle3_convert.targets.mtp import is_only_a_head
from eagle3_gguf.config.limits import MAX_INT32
from eagle3_gguf.kernels.backend import KV_TYPES
from eagle3_gguf.kernels.selection import kernels_for, types_to_take
from eagle3_gguf.llama import footprint, load_settings, preflight, stored_graphs
from eagle3_gguf.llama.devices import Placement, describe_devices
from eagle3_gguf.llama.handle import Handle
from eagle3_gguf.llama.host_weights import multiplied_on_host
from eagle3_gguf.llama.load_rules import ORDINARY_MODEL, LoadRules
from eagle3_gguf.process.deep_stack import call_with_stack_for
from eagle3_gguf.process.library import lib
from eagle3_gguf.process.llama_log import logging_call, recording_log, take_error
from eagle3_gguf.process.pin import PINNED_VERSION
from eagle3_gguf.system.memory import has_address_space_limit

ALL_LAYERS = -1


def _load_error(path: Path) -> Eagle3Error:
    cause = take_error()
    if "regex" in cause.lower() or "regular expression" in cause:
        return Eagle3Error(f"llama.cpp cannot read a pattern of -ot ({cause}). Use ECMAScript's syntax.")
    if "unknown" in cause and path.name.startswith("sha256-"):
        return Eagle3Error(
            f"llama.cpp cannot load Ollama's {path}: {cause}. Ollama stores some architectures in a form of "
            "its own. Use a GGUF of the model from Hugging Face."
        )
    if "unknown" in cause or "invalid ggml type" in cause:
        return Eagle3Error(
            f"{path} is newer than the pinned llama.cpp (llama-cpp-python {PINNED_VERSION}): {cause}. "
            "Update eagle3-gguf, or use a model that this release knows."
        )
    if "alloc" in cause or "memory" in cause:
        return Eagle3Error(
            f"{path} does not fit in memory: {cause}. Try --stock-kernels, a lower -ngl, or a smaller "
            "quantisation."
        )
    return Eagle3Error(f"llama.cpp cannot load {path}: {cause}. Convert or download it again.")


def _free(pointer: object) -> None:
    lib.llama_model_free(pointer)
    stored_graphs.forget()


class LlamaModel(Handle):
    """A model and its tokenizer. Its part on the CPU runs on our kernels, unless `stock_kernels` is set.

    Its MTP head is loaded only if `with_head` is set or the file holds nothing else. A `dry` model has no
    weights and cannot run: it and its contexts only work out their `footprint`. A drafter's file needs the
    `rules` of its kind, so open one with `open_drafter`.
    """

    def __init__(
        self,
        path: Path,
        gpu_layers: int = ALL_LAYERS,
        *,
        stock_kernels: bool = False,
        mmap: bool = True,
        with_head: bool = False,
        placement: Placement | None = None,
        dry: bool = False,
        header: GgufHeader | None = None,
        rules: LoadRules = ORDINARY_MODEL,
    ) -> None:
        self.path, self.gpu_layers, self.dry = path, gpu_layers, dry
        self.placement = placement = placement or Placement()
        self.header = header or read_header(path)
        preflight.check_model(self.header)
        rules.preflight(self.header, path)
        self.has_head = with_head or is_only_a_head(self.header)
        self.devices = placement.devices_for(gpu_layers)
        self.offloaded = bool(self.devices)
        on_host = (
            multiplied_on_host(self.header, gpu_layers, placement) if self.offloaded else self.header.tensors
        )
        self.kernels = kernels_for(on_host.values()) if on_host and not stock_kernels else None
        self._has_tied_head_on_host = self._is_tied and EMBEDDING in on_host
        self.packed_types: list[IntEnum] = []
        if self.kernels and not dry and not placement.stays_mapped:
            self.packed_types = types_to_take(self.kernels, on_host.values())

        params = lib.llama_model_default_params()
        params.n_gpu_layers = gpu_layers
        params.load_mtp = self.has_head
        params.kv_overrides = load_settings.metadata_overrides(rules.changed_keys(self.header))
        params.no_alloc = dry
        mmap = mmap and not has_address_space_limit()
        if dry or not mmap:
            params.load_mode = lib.LLAMA_LOAD_MODE_NONE
        with logging_call() as signals, recording_log() as log:
            self._arrays = load_settings.place(params, self.devices, placement)
            if self.kernels:  # They could not read weights that llama.cpp had repacked.
                params.use_extra_bufts = False
            carry_on = lib.llama_progress_callback(lambda *_: not signals)
            params.progress_callback = carry_on
            with self._packing(mapped=mmap and lib.llama_supports_mmap()):
                pointer = lib.llama_model_load_from_file(os.fsencode(path), params)
            if not pointer:
                raise _load_error(path)
            super().__init__(pointer, _free)

        self.width: int = lib.llama_model_n_embd(pointer)
        self.final_width: int = lib.llama_model_n_embd_out(pointer)
        self.layers: int = lib.llama_model_n_layer(pointer)
        self.trained_context: int = lib.llama_model_n_ctx_train(pointer)
        self.vocabulary_size: int = lib.llama_vocab_n_tokens(self._vocabulary)
        self.adds_bos: bool = lib.llama_vocab_get_add_bos(self._vocabulary)
        self.adds_eos: bool = lib.llama_vocab_get_add_eos(self._vocabulary)
        self.bos: int = lib.llama_vocab_bos(self._vocabulary)
        self.eos: int = lib.llama_vocab_eos(self._vocabulary)
        # Attention can roll back to any position, but a recurrent state only to a snapshot.
        self.can_roll_back = not (lib.llama_model_is_recurrent(pointer) or lib.llama_model_is_hybrid(pointer))
        self.generates_text = (
            not (lib.llama_model_has_encoder(pointer) or lib.llama_model_is_diffusion(pointer))
            and self.header.get(f"{self.header.architecture}.attention.causal", True) is True
            and not is_only_a_head(self.header)
        )
        self.sliding_window: int = lib.llama_model_n_swa(pointer)  # 0 if it has none
        # This is the Jinja source that its prompts are rendered with. --chat-template-file replaces it.
        self.chat_template = self.header.text("tokenizer.chat_template")
        self._in_answer: dict[int, bytes | None] = {}
        self.layer_devices = footprint.layer_devices(log)
        self.footprint: footprint.Footprint = self._estimate_footprint(rules) if dry else Counter()

    def _estimate_footprint(self, rules: LoadRules) -> footprint.Footprint:
        return footprint.of_model(
            self.header,
            self.layer_devices,
            self.placement.overrides,
            vocabulary=self.vocabulary_size,
            layers=MAX_INT32 if self.has_head else self.layers,
            is_tied=self._is_tied and not rules.borrows_head,
            has_tokenizer=rules.loads_tokenizer,
        )

    @property
    def _is_tied(self) -> bool:
        return "output.weight" not in self.header.tensors

    def _packing(self, *, mapped: bool) -> AbstractContextManager[None]:
        """Returns the scope in which loaded weights are repacked for our kernels."""
        if self.kernels is None or not self.packed_types:
            return nullcontext()
        return self.kernels.selected(
            loading=self.packed_types, tied_embedding=self._has_tied_head_on_host, mapped=mapped
        )

    def require_text_generation(self, flag: str) -> None:
        if not self.generates_text:
            raise Eagle3Error(
                f"{self.header.name} ({self.header.architecture}) does not generate text token by token. "
                f"Pass a causal language model with {flag}."
            )

    @property
    def runs_only_our_kernels(self) -> bool:
        """Whether our kernels do all the CPU's heavy work, which they don't for recurrent layers."""
        placement = self.placement
        has_our_attention = placement.flash_attention is not False and set(placement.cache_types) <= KV_TYPES
        return self.kernels is not None and self.can_roll_back and has_our_attention

    def running(self) -> AbstractContextManager[None]:
        """Returns the scope that must wrap every call which builds or runs this model's graphs."""
        return self.kernels.selected() if self.kernels else nullcontext()

    @property
    def device(self) -> str:
        """A description of the hardware that it runs on, such as "CPU (AMD EPYC)"."""
        return describe_devices(self.devices)

    @property
    def _vocabulary(self) -> object:
        return lib.llama_model_get_vocab(self.pointer)

    @property
    def cache_bytes_per_token(self) -> int:
        """A rough size of one token's keys and values in an F16 KV cache."""
        return int(4 * self.layers * lib.llama_model_n_head_kv(self.pointer) * self.head_size)

    @property
    def head_size(self) -> int:
        """The length of one attention head's key."""
        heads: int = lib.llama_model_n_head(self.pointer)
        return self.header.count("attention.key_length", self.width // max(heads, 1))

    def tokenize(self, text: str, *, add_special: bool = True, parse_special: bool = True) -> list[int]:
        """Returns the tokens of a text. The defaults treat it as llama-server treats a prompt."""
        try:
            data = text.encode()
        except UnicodeEncodeError as error:
            raise Eagle3Error(
                f"The prompt is not valid text at character {error.start}. Use UTF-8."
            ) from error
        if (self.adds_bos and self.bos < 0) or (self.adds_eos and self.eos < 0):
            raise Eagle3Error(f"{self.header.name} adds a BOS or EOS token that it lacks. Convert it again.")
        return call_with_stack_for(text, lambda: self._tokenize(data, add_special, parse_special))

    def _tokenize(self, data: bytes, add_special: bool, parse_special: bool) -> list[int]:
        count = -(len(data) + 8)
        while count < 0:
            tokens = (ctypes.c_int32 * -count)()
            count = lib.llama_tokenize(
                self._vocabulary, data, len(data), tokens, len(tokens), add_special, parse_special
            )
        return tokens[:count]

    def piece(self, token: int, *, special: bool = False) -> bytes:
        """Returns a token's bytes. A control token has none, unless `special` is set."""
        if not 0 <= token < self.vocabulary_size:
            return b""
        buffer = ctypes.create_string_buffer(64)
        while (
            size := lib.llama_token_to_piece(self._vocabulary, token, buffer, len(buffer), 0, special)
        ) < 0:
            buffer = ctypes.create_string_buffer(-size)
        return ctypes.string_at(buffer, size)

    def all_pieces(self) -> list[bytes]:
        """Returns the bytes of every token, with control tokens spelled out."""
        spell, vocabulary, buffer = (
            lib.llama_token_to_piece,
            self._vocabulary,
            ctypes.create_string_buffer(64),
        )
        return [
            buffer.raw[:size]
            if (size := spell(vocabulary, token, buffer, 64, 0, True)) >= 0
            else self.piece(token, special=True)
            for token in range(self.vocabulary_size)
        ]

    def ends_answer(self, token: int) -> bool:
        return bool(lib.llama_vocab_is_eog(self._vocabulary, token))

    def in_answer(self, token: int) -> bytes | None:
        """Returns the bytes that a token adds to an answer, or None if it ends the answer."""
        if token not in self._in_answer:
            self._in_answer[token] = None if self.ends_answer(token) else self.piece(token)
        return self._in_answer[token]

    @cached_property
    def ending_tokens(self) -> list[int]:
        return [token for token in range(self.vocabulary_size) if self.ends_answer(token)]

    def fim_token(self, role: str) -> int | None:
        """Returns the fill-in-the-middle token for "pre", "suf", "mid", "rep" or "sep", if there is one."""
        token: int = getattr(lib, f"llama_vocab_fim_{role}")(self._vocabulary)
        return token if token >= 0 else None

    def suppressed_tokens(self) -> list[int]:
        """Returns the tokens that the model's makers say must never be sampled."""
        count = ctypes.c_int32()
        tokens = lib.llama_vocab_get_suppress_tokens(self._vocabulary, ctypes.byref(count))
        return list(tokens[: count.value]) if tokens else []
