"""Defines `Llama`, which takes the place of llama-cpp-python's class of that name."""

import inspect
import logging
import os
import random
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.readers.sources import ModelArgument
from eagle3_gguf.api.llama_cpp_python import chat_formats
from eagle3_gguf.api.llama_cpp_python.adapter import Adapter
from eagle3_gguf.api.llama_cpp_python.chat_formats import ChatHandler
from eagle3_gguf.api.llama_cpp_python.constructor import engine_arguments
from eagle3_gguf.api.llama_cpp_python.errors import ArgumentError, UnsupportedMemberError
from eagle3_gguf.api.llama_cpp_python.methods import Json, LlamaCppPythonMethods
from eagle3_gguf.api.llama_cpp_python.vocabulary import Tokenizer, metadata_of
from eagle3_gguf.config.limits import MAX_SEED, check_optional
from eagle3_gguf.decoding.logits_processors import Hook
from eagle3_gguf.decoding.sequence import TokenSequence
from eagle3_gguf.engine import Engine
from eagle3_gguf.process.library import lib
from eagle3_gguf.results import Piece

# Programs import these along with `Llama`. They hold no model, so llama-cpp-python's own serve.
LlamaGrammar: Any = lib.LlamaGrammar
LogitsProcessorList: Any = lib.LogitsProcessorList
StoppingCriteriaList: Any = lib.StoppingCriteriaList

# These members of llama-cpp-python's class are refused, each with its reason and a remedy.
_REFUSED = {
    "embed create_embedding pooling_type": "this class only generates text. Use llama_cpp.Llama to embed",
    "eval sample scores eval_logits eval_tokens input_ids n_tokens": "a pass also holds draft tokens, so it "
    "cannot be run or read by hand. Use generate, with a logits_processor to see the logits",
    "save_state load_state": "the KV cache cannot be copied. A prefix of the last text is always reused",
    "ctx model model_params context_params": "llama.cpp's own objects are not exposed. Use llama_cpp.Llama",
}
# At a negative temperature, llama-cpp-python draws from the model's own probabilities, after any penalties.
_UNCHANGED_DISTRIBUTION = {
    "temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "typical_p": 1.0, "mirostat_mode": 0,
}  # fmt: skip

logger = logging.getLogger(__name__)


@contextmanager
def _as_value_errors() -> Iterator[None]:
    """Makes our errors `ValueError`s too, which is what llama-cpp-python raises if it cannot load a model."""
    try:
        yield
    except Eagle3Error as error:
        if isinstance(error, ValueError):
            raise
        raise ArgumentError(str(error)) from error


class Llama(LlamaCppPythonMethods):
    """llama-cpp-python's `Llama`, with speculative decoding. What it cannot do is refused by name.

    `model_path` and `draft_model` take whatever `Engine` takes as a model, and `Engine`'s other keywords are
    passed on to it. The engine is the attribute `engine`.
    """

    model_path: str  # type: ignore[assignment]

    longest_token_prefix = staticmethod(lib.Llama.longest_token_prefix)
    logits_to_logprobs = staticmethod(lib.Llama.logits_to_logprobs)

    def __init__(
        self, model_path: ModelArgument, *, n_gpu_layers: int = 0, split_mode: int = 1, main_gpu: int = 0,
        tensor_split: Sequence[float] | None = None, vocab_only: bool = False, use_mmap: bool = True,
        use_mlock: bool = False, kv_overrides: Mapping[str, Any] | None = None, seed: int = MAX_SEED,
        n_ctx: int = 512, n_batch: int = 512, n_ubatch: int = 512, n_threads: int | None = None,
        n_threads_batch: int | None = None, rope_scaling_type: int | None = -1, pooling_type: int = -1,
        attention_type: int = -1, rope_freq_base: float = 0.0, rope_freq_scale: float = 0.0,
        yarn_ext_factor: float = -1.0, yarn_attn_factor: float = 1.0, yarn_beta_fast: float = 32.0,
        yarn_beta_slow: float = 1.0, yarn_orig_ctx: int = 0, logits_all: bool = False,
        embedding: bool = False, offload_kqv: bool = True, flash_attn: bool = False,
        op_offload: bool | None = None, swa_full: bool | None = None, no_perf: bool = False,
        last_n_tokens_size: int = 64, lora_base: str | None = None, lora_scale: float = 1.0,
        lora_path: str | None = None, numa: bool | int = False, chat_format: str | None = None,
        chat_handler: ChatHandler | None = None, draft_model: object = None, tokenizer: object = None,
        type_k: int | None = None, type_v: int | None = None, spm_infill: bool = False, verbose: bool = True,
        **kwargs: Any,
    ) -> None:  # fmt: skip
        given = {name: value for name, value in locals().items() if name not in ("self", "kwargs")}
        defaults = {name: each.default for name, each in inspect.signature(Llama).parameters.items()}
        with _as_value_errors():
            if not isinstance(model_path, str | os.PathLike):
                raise ArgumentError(f"model_path is {model_path!r}. Give the path of a GGUF file.")
            arguments = engine_arguments(given, defaults, kwargs, inspect.signature(Engine).parameters)
            chat_formats.check_chat_handler(chat_handler)
            chat_formats.registered_handler(chat_format)  # A wrong name is refused before the slow work.
            self.set_seed(seed)
            self.engine = Engine(**arguments)
        self.prompter, self._constructor_arguments = self.engine.prompter, given | kwargs
        self.model_path, self.verbose, self.draft_model = os.fspath(model_path), verbose, draft_model
        self.n_threads, self.n_batch = self.engine.threads, min(n_batch, self.n_ctx())
        self.n_threads_batch, self.last_n_tokens_size = self.n_threads, last_n_tokens_size
        self.tensor_split, self.numa, self.spm_infill = tensor_split, numa, spm_infill
        self.lora_base, self.lora_scale, self.lora_path = lora_base, lora_scale, lora_path
        self.kv_overrides, self.cache = kv_overrides, None
        self.metadata = metadata_of(self.prompter.model.header)
        self.tokenizer_ = Tokenizer(self.prompter)
        if chat_format is None and chat_handler is None:
            has_template = "tokenizer.chat_template" in self.metadata or kwargs.get("chat_template_file")
            chat_format = chat_formats.OWN_TEMPLATE if has_template else chat_formats.FALLBACK_FORMAT
        self.chat_format, self.chat_handler = chat_format, chat_handler
        # The adapter must not refer back to this object, or `del` would not free the models at once.
        self._adapter = Adapter(self.prompter, self.model_path, self.engine._run, self.engine._run_to_end)
        self._may_use_cache = True

    @classmethod
    def from_pretrained(
        cls, repo_id: str, filename: str | None = None, additional_files: Sequence[str] | None = None,
        local_dir: ModelArgument | None = None, local_dir_use_symlinks: bool | str = "auto",
        cache_dir: ModelArgument | None = None, **kwargs: Any,
    ) -> "Llama":  # fmt: skip
        """Downloads and loads the file that matches `filename`, or with none the file that -m would take.

        `local_dir_use_symlinks` does nothing, because Hugging Face's client no longer has it.
        """
        # The hub's client is slow to import, and local files don't need it.
        from eagle3_gguf.api.llama_cpp_python.pretrained import download_model

        if filename is None:
            if additional_files or local_dir or cache_dir:
                raise ArgumentError("additional_files, local_dir and cache_dir need a filename. Give one.")
            return cls(repo_id, **kwargs)
        with _as_value_errors():
            path = download_model(repo_id, [filename, *(additional_files or ())], local_dir, cache_dir)
        return cls(str(path), **kwargs)

    def __enter__(self) -> "Llama":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the constructor's arguments, so that unpickling loads the model again."""
        return partial(type(self), **self._constructor_arguments), ()

    if not TYPE_CHECKING:  # A type checker should still report a mistyped name.

        def __getattr__(self, name: str) -> Any:
            if why := next((why for names, why in _REFUSED.items() if name in names.split()), None):
                raise UnsupportedMemberError(f"Llama.{name} is not supported: {why}.")
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def close(self) -> None:
        """Frees the models."""
        self.engine.close()

    def reset(self) -> None:
        """Makes the next call prefill its whole prompt, whatever the KV cache holds."""
        self._may_use_cache = False

    def set_seed(self, seed: int | None) -> None:
        """Fixes the series of seeds that later calls draw from. With -1 it is random."""
        check_optional("seed", seed, -1, MAX_SEED)
        self._seeds = random.Random(None if seed is None or seed in (-1, MAX_SEED) else int(seed))

    def set_cache(self, cache: object) -> None:
        if cache is not None:
            logger.warning("Llama.set_cache has no effect here. A prefix of the last text is always reused.")

    def n_ctx(self) -> int:
        return self.engine.ctx_size

    def n_embd(self) -> int:
        return self.prompter.model.width

    def n_vocab(self) -> int:
        return self.prompter.model.vocabulary_size

    def token_bos(self) -> int:
        return self.prompter.model.bos

    def token_eos(self) -> int:
        return self.prompter.model.eos

    def token_nl(self) -> int:
        return int(lib.llama_vocab_nl(lib.llama_model_get_vocab(self.prompter.model.pointer)))

    def tokenizer(self) -> Tokenizer:
        return self.tokenizer_

    def tokenize(self, text: bytes, add_bos: bool = True, special: bool = False) -> list[int]:
        """Returns the tokens of UTF-8 bytes. With `special`, a control token's text becomes that token."""
        return self.tokenizer_.tokenize(text, add_bos, special)

    def detokenize(
        self, tokens: Sequence[int], prev_tokens: Sequence[int] | None = None, special: bool = False
    ) -> bytes:
        """Returns the tokens' bytes. Control tokens have none, unless `special` is set."""
        return self.tokenizer_.detokenize(tokens, prev_tokens, special)

    def generate(
        self, tokens: Sequence[int], top_k: int = 40, top_p: float = 0.95, min_p: float = 0.05,
        typical_p: float = 1.0, temp: float = 0.8, repeat_penalty: float = 1.0, reset: bool = True,
        frequency_penalty: float = 0.0, presence_penalty: float = 0.0, tfs_z: float = 1.0,
        mirostat_mode: int = 0, mirostat_tau: float = 5.0, mirostat_eta: float = 0.1,
        penalize_nl: bool = True, logits_processor: Hook | Sequence[Hook] | None = None,
        stopping_criteria: Hook | None = None, grammar: object = None,
    ) -> Generator[int, object, None]:  # fmt: skip
        """Yields the tokens that continue `tokens`, until one ends the answer or the context is full."""
        arguments = dict(locals())
        if not reset:
            raise ArgumentError("reset=False is not supported. Pass all the tokens; their prefix is reused.")
        arguments |= {"prompt": self.prompter.checked_ids(tokens), "temperature": temp, "seed": None}
        for token in self._adapter.tokens(self._with_settings(arguments)):
            if (yield token) is not None:
                raise ArgumentError("Sending tokens to generate is not supported. Call it again with them.")

    def create_chat_completion_openai_v1(self, *args: Any, **kwargs: Any) -> Any:
        """Answers like `create_chat_completion`, in the types of the `openai` package."""
        try:
            from openai.types.chat import ChatCompletion, ChatCompletionChunk
        except ImportError as error:
            raise ImportError("This method needs the openai package. Run `pip install openai`.") from error
        reply = self.create_chat_completion(*args, **kwargs)
        if isinstance(reply, dict):
            return ChatCompletion.model_validate(reply)
        return map(ChatCompletionChunk.model_validate, reply)

    def _with_settings(self, arguments: Json) -> Json:
        """Adds what the constructor, `set_seed` and `reset` have set to a call's arguments."""
        if (seed := arguments["seed"]) is None:
            seed = self._seeds.randrange(MAX_SEED)
        else:
            self.set_seed(seed)
        if isinstance(temperature := arguments["temperature"], int | float) and temperature < 0:
            arguments = arguments | _UNCHANGED_DISTRIBUTION
        may_use_cache, self._may_use_cache = self._may_use_cache, True
        return arguments | {
            "seed": -1 if seed == MAX_SEED else seed,
            "cache_prompt": may_use_cache,
            "repeat_last_n": self.last_n_tokens_size,
        }

    def _complete(self, arguments: Json) -> Json | Iterator[Json]:
        return super()._complete(self._with_settings(arguments))

    def _chat(self, arguments: Json) -> Json | Iterator[Json]:
        handler = self.chat_handler or chat_formats.handler_for(self.chat_format, self.prompter)
        if handler is None:
            return super()._chat(self._with_settings(arguments))
        chat_formats.check_chat_handler(handler)
        reply: Json | Iterator[Json] = handler(llama=self, **chat_formats.handler_arguments(arguments))
        return reply

    def _run(self, sequence: TokenSequence) -> Generator[Piece, None, None]:
        return self.engine._run(sequence)

    def _run_to_end(self, sequence: TokenSequence) -> list[Piece]:
        return self.engine._run_to_end(sequence)
