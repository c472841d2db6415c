"""The Python interface."""

import logging
import threading
from collections.abc import Generator, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, cast

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.inputs import read_text
from eagle3_convert.sources import ModelArgument
from eagle3_gguf import settings
from eagle3_gguf.chat.template import CHATML, ChatTemplate, Message
from eagle3_gguf.decoding.sequence import Sequence
from eagle3_gguf.decoding.statistics import Tally
from eagle3_gguf.decoding.stopping import StoppingText
from eagle3_gguf.llama.library import has_gpu
from eagle3_gguf.llama.model import ALL_LAYERS
from eagle3_gguf.loading import choose_context_size, load_pair, make_decoder, make_tree_decoder, saved_costs
from eagle3_gguf.models import Models
from eagle3_gguf.planning.measuring import SavedCosts
from eagle3_gguf.results import Piece, Result
from eagle3_gguf.settings import Sampling, check_optional

Prompt = str | Iterable[Message] | Iterable[int]

_MAX_CHARACTERS_PER_TOKEN = 256

logger = logging.getLogger(__name__)


class Engine:
    """A target model and its drafter. With no `model`, SmolLM2-135M-Instruct and the bundled drafter.

    Both may be a GGUF file, a checkpoint folder or a Hugging Face id. The other arguments are the command
    line's flags. Every mistake that a caller can fix raises `Eagle3Error`.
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
    ) -> None:
        check_optional("The context size (-c)", ctx_size, 0, settings.MAX_CONTEXT)
        check_optional("The thread count (-t)", threads, -1, settings.MAX_THREADS)
        check_optional("The number of GPU layers (-ngl)", n_gpu_layers, ALL_LAYERS, settings.MAX_INT32)
        check_optional("The chain length (--chain)", chain, 1, settings.MAX_CHAIN)
        check_optional(
            "The drafter's window (--draft-window)",
            draft_window,
            settings.MIN_DRAFT_WINDOW,
            settings.MAX_CONTEXT,
        )
        template = None if chat_template_file is None else _read_template(Path(chat_template_file))
        models = Models.locate(model, draft, no_draft=no_draft)
        if chain is not None and models.drafter is None and not no_draft:
            raise Eagle3Error("--chain needs a drafter. Give one with -md, or leave --chain out.")
        if n_gpu_layers and not has_gpu():
            logger.warning("This build of llama-cpp-python sees no GPU, so -ngl has no effect.")

        self.threads = threads if threads and threads > 0 else settings.default_threads()
        self.n_gpu_layers = ALL_LAYERS if n_gpu_layers is None else n_gpu_layers
        self.chain = chain  # None leaves it to the planner
        self.draft_window = draft_window or settings.DEFAULT_DRAFT_WINDOW
        with ExitStack() as stack:
            pair = load_pair(models, self.n_gpu_layers, stack, stock_kernels=stock_kernels)
            self.ctx_size = choose_context_size(pair.target, ctx_size)
            sizes = {"context_size": self.ctx_size, "threads": self.threads, "window": self.draft_window}
            self._saved_costs: SavedCosts | None = None
            if chain or no_draft or not pair.target.can_roll_back or (no_lookup and not pair.drafter):
                self._decoder = make_decoder(pair, depth=chain or 0, **sizes)
            else:
                self._saved_costs = costs = saved_costs(pair, self.threads, self.n_gpu_layers)
                self._decoder = make_tree_decoder(
                    pair, costs.model, lookup=not no_lookup, branches=not no_tree, **sizes
                )
                costs.load_or_measure(self._decoder.target)
                stack.callback(costs.save)
            self._resources = stack.pop_all()
        self.lookup = self._saved_costs is not None and not no_lookup
        self.model_path = pair.target.path
        self.draft_path = pair.drafter.path if pair.drafter else None
        self._model = target = pair.target
        self.kernels = target.kernels.name if target.kernels else "stock"
        self.device = target.device
        self._bos, self._eos = (
            target.piece(token, special=True).decode(errors="replace") for token in (target.bos, target.eos)
        )
        template = template or target.header.text("tokenizer.chat_template") or "chatml"
        self._template = ChatTemplate(
            CHATML if template == "chatml" else template, bos=self._bos, eos=self._eos
        )
        self._lock = threading.RLock()
        self._in_cache: Sequence | None = None
        self._record = Tally()  # of the drafter's first guesses, in all answers
        self._warned = False

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with self._lock:
            self._resources.close()

    def tokenize(self, prompt: Prompt, *, system: str | None = None, raw: bool = False) -> list[int]:
        """The tokens that `generate` would start from."""
        if raw and system is not None:
            raise Eagle3Error("--system needs the chat template, which --raw turns off. Drop one of them.")
        if isinstance(prompt, str) and raw:
            return self._tokenize(prompt)
        if isinstance(prompt, bytes) or not isinstance(prompt, Iterable):
            raise Eagle3Error(f"The prompt is {type(prompt).__name__}. Give text, messages or token ids.")
        items: list[Any] = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
        if items and all(hasattr(item, "__index__") for item in items):
            if system is not None or not all(0 <= item < self._model.vocabulary_size for item in items):
                raise Eagle3Error(
                    f"Token ids must run from 0 to {self._model.vocabulary_size - 1}, with no system text."
                )
            return [int(item) for item in items]
        if raw:
            raise Eagle3Error("Messages need the chat template, which raw=True turns off. Give text instead.")
        text = self._template.render(
            [{"role": "system", "content": system}, *items] if system is not None else items
        )
        # The tokenizer adds these itself.
        text = text.removeprefix(self._bos) if self._model.adds_bos else text
        return self._tokenize(text.removesuffix(self._eos) if self._model.adds_eos else text)

    def _tokenize(self, text: str) -> list[int]:
        if len(text) > self.ctx_size * _MAX_CHARACTERS_PER_TOKEN:
            raise self._too_long(f"{len(text)} characters")
        with self._lock:
            return self._model.tokenize(text)

    def _too_long(self, size: str) -> Eagle3Error:
        return Eagle3Error(
            f"The prompt has {size}, which leaves no room for an answer in a context of {self.ctx_size}. "
            f"Shorten it, or raise -c (the model was trained on {self._model.trained_context})."
        )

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
        with self._lock:  # threads take turns by the answer, not by the round
            *_, last = self._run(self._start(prompt, system, raw, max_tokens, sampling, stop), cache_prompt)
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
    ) -> Generator[Piece, None, None]:
        """Like `generate`, a piece for each round. The last piece carries the result."""
        sampling = Sampling(temperature, top_k, top_p, min_p, repeat_penalty, seed)
        return self._run(self._start(prompt, system, raw, max_tokens, sampling, stop), cache_prompt)

    def _start(
        self,
        prompt: Prompt,
        system: str | None,
        raw: bool,
        max_tokens: int | None,
        sampling: Sampling,
        stop: str | Iterable[str] | None,
    ) -> Sequence:
        settings.check_max_tokens(max_tokens)
        text = StoppingText(() if stop is None else stop)
        tokens = self.tokenize(prompt, system=system, raw=raw)
        if not tokens:
            raise Eagle3Error("The prompt is empty. Give some text to continue.")
        if len(tokens) >= self.ctx_size:
            raise self._too_long(f"{len(tokens)} tokens")
        unlimited = max_tokens is None or max_tokens < 0
        limit = self.ctx_size if unlimited else min(self.ctx_size, len(tokens) + cast(int, max_tokens))
        with self._lock:
            return Sequence(self._model, tokens, sampling, text, limit)

    def _run(self, sequence: Sequence, cache_prompt: bool) -> Generator[Piece, None, None]:
        with sequence.sampler:
            while sequence.finish_reason is None:
                with self._lock:
                    # Whatever came before, finished, abandoned or interrupted, is cleared only now. So a
                    # stream that another one displaced can still go on, by reading its tokens again.
                    previous, self._in_cache = self._in_cache, None  # until the round has ended well
                    if previous is not sequence:
                        self._decoder.restart(sequence, previous if cache_prompt else None)
                    self._decoder.step([sequence])
                    self._in_cache = sequence
                if sequence.finish_reason is None and (piece := sequence.take_piece()).tokens:
                    yield piece
        if self._saved_costs:
            with self._lock:
                self._saved_costs.save_now_and_then()
        self._warn_if_drafts_fail(sequence)
        yield sequence.take_piece()

    def _warn_if_drafts_fail(self, sequence: Sequence) -> None:
        self._record.guesses += sequence.tally.guesses
        self._record.right_guesses += sequence.tally.right_guesses
        if self._record.acceptance_is_near_zero and not self._warned:
            self._warned = True
            logger.warning(
                "Acceptance is near zero: %d of the drafter's %d first guesses. The text is right, but "
                "the drafter gains nothing. Likely causes: it was trained for another model or "
                "fine-tune; its taps, RoPE base or norm_before_residual are wrong; the chat template is "
                "missing or wrong; or the text is in a language or at a temperature that it was not "
                "trained on.",
                self._record.right_guesses,
                self._record.guesses,
            )


def _read_template(path: Path) -> str:
    if not (source := read_text(path)).strip():
        raise Eagle3Error(f"The chat template {path} is empty. Pass a file with a Jinja template.")
    return source
