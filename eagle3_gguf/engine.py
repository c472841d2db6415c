"""The Python interface."""

import logging
import threading
from collections.abc import Generator, Iterable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import cast

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.files.inputs import read_text
from eagle3_convert.readers.sources import ModelArgument
from eagle3_gguf.api.llama_cpp_python.methods import LlamaCppPythonMethods
from eagle3_gguf.config import limits
from eagle3_gguf.config.device_flags import DeviceFlags, ListArgument
from eagle3_gguf.config.limits import check_optional
from eagle3_gguf.config.sampling import Sampling
from eagle3_gguf.decoding.scheduler import Scheduler
from eagle3_gguf.decoding.sequence import TokenSequence
from eagle3_gguf.decoding.statistics import RoundCounters
from eagle3_gguf.drafters.registry import kind_of
from eagle3_gguf.loading.decoder import Blueprint
from eagle3_gguf.loading.layout import choose_layout
from eagle3_gguf.loading.load import saved_costs
from eagle3_gguf.loading.memory_fit import fit_memory
from eagle3_gguf.loading.pair import ModelFiles, open_pair
from eagle3_gguf.loading.sources import ModelSources
from eagle3_gguf.results import Piece, Result
from eagle3_gguf.system.cpu import choose_threads
from eagle3_gguf.text.prompter import Prompt, Prompter

logger = logging.getLogger(__name__)


class Engine(LlamaCppPythonMethods):
    """A target model and its drafter. With no `model`, SmolLM2-360M-Instruct and its bundled drafter.

    Both may be a GGUF file, a checkpoint folder or a Hugging Face id. With no `draft`, a target gets its
    MTP head or a known drafter; "none" declines those. The other arguments are the command line's flags.
    Every mistake that a caller can fix raises `Eagle3Error`.
    """

    def __init__(
        self,
        model: ModelArgument | None = None,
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
    ) -> None:
        check_optional("The context size (-c)", ctx_size, 0, limits.MAX_CONTEXT)
        check_optional("The thread count (-t)", threads, -1, limits.MAX_THREADS)
        self.device_flags = DeviceFlags.parse(
            n_gpu_layers=n_gpu_layers, n_gpu_layers_draft=n_gpu_layers_draft, device=device,
            device_draft=device_draft, tensor_split=tensor_split, n_cpu_moe=n_cpu_moe, cpu_moe=cpu_moe,
            override_tensor=override_tensor, flash_attn=flash_attn, cache_type_k=cache_type_k,
            cache_type_v=cache_type_v, rpc=rpc, fit=fit,
        )  # fmt: skip
        check_optional("The chain length (--chain)", chain, 1, limits.MAX_CHAIN)
        check_optional(
            "The drafter's window (--draft-window)",
            draft_window,
            limits.MIN_DRAFT_WINDOW,
            limits.MAX_CONTEXT,
        )
        if parallel != limits.AUTO_PARALLEL:
            check_optional("The number of requests at once (-np)", parallel, 1, limits.MAX_PARALLEL)
        check_optional("The batch size (-b, -ub)", batch_size, 1, limits.MAX_INT32)
        template = None if chat_template_file is None else _read_template(Path(chat_template_file))
        models = ModelSources.locate(model, draft, no_draft=no_draft)
        if chain is not None and models.drafter is None and not no_draft:
            raise Eagle3Error("--chain needs a drafter. Give one with -md, or leave --chain out.")

        self.threads = choose_threads(threads)
        self.chain = chain  # None leaves it to the planner
        blueprint = Blueprint(
            self.threads,
            chain,
            no_draft,
            no_lookup,
            no_tree,
            draft_window,
            parallel,
            batch_size,
            stock_kernels,
        )
        with ExitStack() as stack:
            layout = choose_layout(self.device_flags, stack)
            self.fit = fit_memory(
                files := ModelFiles.of(models), blueprint, layout, self.device_flags, ctx_size
            )
            self.layout, self.ctx_size = self.fit.setup.layout, self.fit.setup.context_size
            self.n_gpu_layers = self.layout.gpu_layers
            pair = open_pair(files, self.layout, stack, stock_kernels=stock_kernels)
            pair = replace(pair, small_cache=self.fit.setup.small_cache)
            capacity = blueprint.capacity(pair)
            self.draft_window, self.parallel = blueprint.window(pair), capacity.parallel
            costs = saved_costs(pair, self.threads, self.n_gpu_layers) if blueprint.is_planned(pair) else None
            decoder = blueprint.build(pair, self.ctx_size, costs.model if costs else None)
            if costs:
                costs.load_or_measure(decoder.target)
                stack.callback(costs.save)
            self._saved_costs, self._resources = costs, stack.pop_all()
        self.lookup = self._saved_costs is not None and not no_lookup
        self.model_path = pair.target.path
        self.draft_path = pair.drafter.path if pair.drafter else None  # the target's, for its own head
        # llama-server's name for its kind
        self.draft_type = kind_of(pair.drafter).spec_type(pair.drafter.header) if pair.drafter else None
        self.kernels = pair.target.kernels.name if pair.target.kernels else "stock"
        self.device = pair.target.device
        self.prompter = Prompter(pair.target, self.ctx_size, template)
        self._scheduler = Scheduler(decoder, capacity.parallel, capacity.contexts * self.ctx_size)
        self._lock = threading.RLock()
        self._record = RoundCounters()  # of the drafter's first guesses, in all answers
        self._warned, self._has_taps = False, bool(pair.taps)
        if self.lookup and draft is None and pair.drafter is None:
            logger.info("With no drafter, the lookup drafts alone. `eagle3-gguf train` makes one.")

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with self._lock, self.prompter.lock:
            self._resources.close()

    def tokenize(self, prompt: Prompt, *, system: str | None = None, raw: bool = False) -> list[int]:
        """The tokens that `generate` would start from."""
        return self.prompter.tokenize(prompt, system=system, raw=raw)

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
    ) -> Result:
        """Answer `prompt`: a user's message (or the whole text, if `raw`), messages, or token ids.

        With `cache_prompt`, a start that it shares with the engine's last text is not read again.
        """
        sampling = Sampling(temperature, top_k, top_p, min_p, repeat_penalty, seed)
        tokens = self.tokenize(prompt, system=system, raw=raw)
        sequence = self.prompter.start(tokens, sampling, max_tokens, stop, cache_prompt=cache_prompt)
        return cast(Result, self._run_to_end(sequence)[-1].result)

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
    ) -> Generator[Piece, None, None]:
        """Like `generate`, a piece for each round. The last piece carries the result."""
        sampling = Sampling(temperature, top_k, top_p, min_p, repeat_penalty, seed)
        tokens = self.tokenize(prompt, system=system, raw=raw)
        return self._run(self.prompter.start(tokens, sampling, max_tokens, stop, cache_prompt=cache_prompt))

    def advance(self, waiting: list[TokenSequence]) -> list[TokenSequence]:
        """One pass for the first few of some unfinished sequences from `prompter`. Returns those served."""
        with self._lock:
            served = self._scheduler.step(waiting)
            for sequence in served:
                if sequence.ended:
                    self._warn_if_drafts_fail(sequence)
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
        with self._lock:  # threads take turns by the answer, not by the round
            return list(self._run(sequence))

    def _warn_if_drafts_fail(self, sequence: TokenSequence) -> None:
        self._record.guesses += sequence.tally.guesses
        self._record.right_guesses += sequence.tally.right_guesses
        if self._record.acceptance_is_near_zero and not self._warned:
            self._warned = True
            logger.warning(
                "Acceptance is near zero: %d of the drafter's %d first guesses. The text is right, but "
                "the drafter gains nothing. Likely causes: it was trained for another model or "
                "fine-tune; %sthe chat template is missing or wrong; or the text is in a language or at a "
                "temperature that it was not trained on. `eagle3-gguf check` looks for the cause.",
                self._record.right_guesses,
                self._record.guesses,
                "its taps, RoPE base or norms are wrong; " if self._has_taps else "",
            )


def _read_template(path: Path) -> str:
    if not (source := read_text(path)).strip():
        raise Eagle3Error(f"The chat template {path} is empty. Pass a file with a Jinja template.")
    return source
