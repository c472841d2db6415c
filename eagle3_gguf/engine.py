"""Defines `Engine`, which is the Python interface."""

import logging
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, cast

from eagle3_convert.readers.sources import ModelArgument
from eagle3_gguf.api.llama_cpp_python.methods import LlamaCppPythonMethods
from eagle3_gguf.config.device_flags import ListArgument
from eagle3_gguf.config.engine_config import EngineConfig
from eagle3_gguf.config.sampling import Sampling
from eagle3_gguf.config.stored_sampling import stored_sampling
from eagle3_gguf.decoding.logits_processors import LogitsProcessors
from eagle3_gguf.decoding.sequence import TokenSequence
from eagle3_gguf.decoding.statistics import RoundCounters
from eagle3_gguf.drafters.registry import kind_of
from eagle3_gguf.llama.chat_template import continues
from eagle3_gguf.loading.load import load
from eagle3_gguf.loading.sources import ModelSources
from eagle3_gguf.process.forks import check_fork, is_refused_child, watched_lock
from eagle3_gguf.process.llama_forks import note_engine
from eagle3_gguf.results import Piece, Result
from eagle3_gguf.text.prompter import Prompt, Prompter
from eagle3_gguf.text.reasoning_separator import ReasoningSeparator
from eagle3_gguf.text.template_file import read_template

logger = logging.getLogger(__name__)


class Engine(LlamaCppPythonMethods):
    """A target model and its drafter, loaded and ready to generate.

    `model` and `draft` may each be a GGUF file, a checkpoint folder or a Hugging Face id. The default model
    is SmolLM2-360M-Instruct. With no `draft`, a target gets its default drafter, and with "none" it gets no
    drafter. The other arguments are the command line's flags. Every mistake that a caller can fix raises
    `Eagle3Error`.
    """

    def __init__(
        self,
        model: ModelArgument | ModelSources | None = None,
        draft: ModelArgument | None = None,
        *,
        ctx_size: int | None = None,
        threads: int | None = None,
        n_gpu_layers: int | None = None,
        no_draft: bool = False,
        chain: int | None = None,
        stock_kernels: bool = False,
        chat_template_file: ModelArgument | None = None,
        no_lookup: bool = False,
        no_tree: bool = False,
        draft_window: int | None = None,
        parallel: int | None = None,
        batch_size: int | None = None,
        n_gpu_layers_draft: int | None = None,
        device: ListArgument = None,
        device_draft: ListArgument = None,
        tensor_split: ListArgument = None,
        n_cpu_moe: int | None = None,
        cpu_moe: bool = False,
        override_tensor: ListArgument = None,
        flash_attn: bool | str | None = None,
        cache_type_k: str | None = None,
        cache_type_v: str | None = None,
        rpc: ListArgument = None,
        fit: bool | str = True,
        draft_fp8_cache: bool = False,
        draft_graph: str | None = None,
    ) -> None:
        arguments = {name: value for name, value in locals().items() if name != "self"}
        sources = arguments.pop("model") if isinstance(model, ModelSources) else None
        config = EngineConfig.parse(**arguments)
        template = None if chat_template_file is None else read_template(Path(chat_template_file))
        check_fork()
        self._lock = watched_lock()
        with self._lock, ExitStack() as stack:
            note_engine(config.threads, has_workers=bool(config.devices.workers))
            loaded = load(config, stack, sources)
            self._resources = stack.pop_all()
        target, drafter = loaded.pair.target, loaded.pair.drafter

        self.threads, self.chain, self.device_flags = config.threads, config.chain, config.devices
        self.fit, self.layout = loaded.fit, loaded.fit.setup.layout
        self.ctx_size, self.n_gpu_layers = loaded.sizes.context_size, self.layout.gpu_layers
        self.draft_window, self.parallel = loaded.sizes.draft_window, loaded.sizes.capacity.parallel
        self.lookup = loaded.costs is not None and not config.no_lookup
        self.model_path, self.device = target.path, target.device
        self.kernels = target.kernels.name if target.kernels else "stock"
        self.draft_path = drafter.path if drafter else None  # For an MTP head, this is the target's file.
        # This is llama-server's name for the kind of drafter.
        self.draft_type = kind_of(drafter).spec_type(drafter.header) if drafter else None
        self.draft_graph = loaded.pair.draft_graph
        self._pair = loaded.pair
        self.prompter = Prompter(target, self.ctx_size, template)
        target.chat_template = self.prompter.template.source

        self._scheduler, self._saved_costs = loaded.scheduler, loaded.costs
        self._separator = ReasoningSeparator(self.prompter)
        self._first_guesses = RoundCounters()  # This counts the drafter's top-1 hits over all answers.
        self._warned, self._has_taps = False, bool(loaded.pair.taps)

    @property
    def peer_draft_type(self) -> str | None:
        """The value of --spec-type with which llama-server runs the same drafter, or None if it cannot."""
        target, drafter = self._pair.target, self._pair.drafter
        can_run = drafter and kind_of(drafter).suits_llama_server(target.header, drafter.header)
        return self.draft_type if can_run else None

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Frees the models. The engine cannot be used afterwards."""
        if is_refused_child():  # A forked child leaves the models for its parent to free.
            return
        with self._lock, self.prompter.lock:
            self._resources.close()

    def gguf_sampling(self) -> dict[str, Any]:
        """Returns the sampling defaults that the target's GGUF stores, as keywords for `generate`."""
        return stored_sampling(self._pair.target.header, Sampling)

    def tokenize(
        self,
        prompt: Prompt,
        *,
        system: str | None = None,
        raw: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """Returns the tokens that `generate` would start from."""
        return self.prompter.tokenize(prompt, system=system, raw=raw, variables=chat_template_kwargs)

    def generate(
        self,
        prompt: Prompt,
        *,
        max_tokens: int | None = None,
        temperature: float = Sampling.temperature,
        top_k: int = Sampling.top_k,
        top_p: float = Sampling.top_p,
        min_p: float = Sampling.min_p,
        repeat_penalty: float = Sampling.repeat_penalty,
        seed: int | None = None,
        stop: str | Iterable[str] | None = None,
        system: str | None = None,
        raw: bool = False,
        cache_prompt: bool = False,
        top_n_sigma: float = Sampling.top_n_sigma,
        xtc_probability: float = Sampling.xtc_probability,
        xtc_threshold: float = Sampling.xtc_threshold,
        dry_multiplier: float = Sampling.dry_multiplier,
        dry_base: float = Sampling.dry_base,
        dry_allowed_length: int = Sampling.dry_allowed_length,
        dry_penalty_last_n: int = Sampling.dry_penalty_last_n,
        dry_sequence_breakers: Sequence[str] = Sampling.dry_sequence_breakers,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        separate_reasoning: bool = False,
    ) -> Result:
        """Answers `prompt`, which is a user's message (or the whole text, if `raw`), messages, or token ids.

        With `cache_prompt`, a prefix that it has in common with the engine's last text is not prefilled
        again. `chat_template_kwargs` are variables for the chat template. With `separate_reasoning`, the
        model's reasoning goes to the result's `reasoning`, and `text` has only the answer.
        """
        pieces = self._answer(dict(locals()))
        with self._lock:  # Another thread waits for the whole answer, not only for a round.
            *_, last = pieces
        return cast(Result, last.result)

    def stream(
        self,
        prompt: Prompt,
        *,
        max_tokens: int | None = None,
        temperature: float = Sampling.temperature,
        top_k: int = Sampling.top_k,
        top_p: float = Sampling.top_p,
        min_p: float = Sampling.min_p,
        repeat_penalty: float = Sampling.repeat_penalty,
        seed: int | None = None,
        stop: str | Iterable[str] | None = None,
        system: str | None = None,
        raw: bool = False,
        cache_prompt: bool = False,
        top_n_sigma: float = Sampling.top_n_sigma,
        xtc_probability: float = Sampling.xtc_probability,
        xtc_threshold: float = Sampling.xtc_threshold,
        dry_multiplier: float = Sampling.dry_multiplier,
        dry_base: float = Sampling.dry_base,
        dry_allowed_length: int = Sampling.dry_allowed_length,
        dry_penalty_last_n: int = Sampling.dry_penalty_last_n,
        dry_sequence_breakers: Sequence[str] = Sampling.dry_sequence_breakers,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        separate_reasoning: bool = False,
    ) -> Generator[Piece, None, None]:
        """Answers like `generate`, but yields a piece for each round. The last piece carries the result."""
        return self._answer(dict(locals()))

    def _answer(self, given: dict[str, Any]) -> Generator[Piece, None, None]:
        """Checks the arguments of `stream`, and returns a generator that has not started."""
        sampling, prompt, separates = Sampling.among(given), given["prompt"], given["separate_reasoning"]
        if isinstance(prompt, Iterable) and not isinstance(prompt, str | bytes):
            prompt = list(prompt)
        tokens = self.tokenize(
            prompt,
            system=given["system"],
            raw=given["raw"],
            chat_template_kwargs=given["chat_template_kwargs"],
        )
        markers = self._separator.markers if separates else None
        sequence = self.prompter.start(
            tokens,
            sampling,
            given["max_tokens"],
            given["stop"],
            cache_prompt=given["cache_prompt"],
            steering=LogitsProcessors(shown=markers) if markers else None,
        )
        if not separates:
            return self._run(sequence)
        is_continued = isinstance(prompt, list) and isinstance(prompt[-1], Mapping) and continues(prompt)
        return self._separator.separate(
            self._run(sequence), tokens, prompt[-1]["content"] if is_continued else ""
        )

    def advance(self, waiting: list[TokenSequence]) -> list[TokenSequence]:
        """Runs one pass for the first few of some unfinished sequences from `prompter`, and returns those."""
        check_fork()
        with self._lock:
            served = self._scheduler.step(waiting)
            for sequence in served:
                if sequence.ended:
                    self._warn_if_acceptance_is_near_zero(sequence)
                    if self._saved_costs:
                        self._saved_costs.save_now_and_then()
        return served

    def _run(self, sequence: TokenSequence) -> Generator[Piece, None, None]:
        with sequence.sampler:
            while not sequence.ended:
                self.advance([sequence])
                if not sequence.ended and (piece := sequence.take_piece()).tokens:
                    yield piece
        if sequence.error:
            raise sequence.error
        yield sequence.take_piece()

    def _run_to_end(self, sequence: TokenSequence) -> list[Piece]:
        with self._lock:  # Another thread waits for the whole answer, not only for a round.
            return list(self._run(sequence))

    def _warn_if_acceptance_is_near_zero(self, sequence: TokenSequence) -> None:
        self._first_guesses.guesses += sequence.tally.guesses
        self._first_guesses.right_guesses += sequence.tally.right_guesses
        if self._first_guesses.acceptance_is_near_zero and not self._warned:
            self._warned = True
            logger.warning(
                "Acceptance is near zero: %d of the drafter's %d first guesses. The text is right, but "
                "the drafter gains nothing. Likely causes: it was trained for another model or "
                "fine-tune; %sthe chat template is missing or wrong; or the text is in a language or at a "
                "temperature that it was not trained on. `eagle3-gguf check` looks for the cause.",
                self._first_guesses.right_guesses,
                self._first_guesses.guesses,
                "its taps, RoPE base or norms are wrong; " if self._has_taps else "",
            )
