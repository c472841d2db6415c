"""The state of one prompt and its answer."""

from itertools import compress, count
from operator import ne

from eagle3_gguf.config.sampling import ExtraSampling, Sampling
from eagle3_gguf.decoding.logits_processors import LogitsProcessors
from eagle3_gguf.decoding.statistics import RoundCounters
from eagle3_gguf.decoding.stopping import StoppingText
from eagle3_gguf.llama.context import Context
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.llama.sampler import Sampler
from eagle3_gguf.results import FinishReason, Piece, Result


def common_prefix_length(one: list[int], other: list[int]) -> int:
    """Returns how many tokens two lists have in common at their start."""
    return next(compress(count(), map(ne, one, other)), min(len(one), len(other)))


class TokenSequence:
    """A prompt and its answer so far, with its sampler and its stop state.

    `limit` bounds the tokens of the prompt and the answer together. `fine` holds the extra sampling settings,
    and `steering` the logits processors.
    """

    def __init__(
        self,
        model: LlamaModel,
        prompt: list[int],
        sampling: Sampling,
        text: StoppingText,
        limit: int,
        slot: int = 0,
        *,
        fine: ExtraSampling | None = None,
        steering: LogitsProcessors | None = None,
        cache_prompt: bool = False,
    ) -> None:
        self.tokens = list(prompt)
        self.prompt_length = len(prompt)
        self.slot = slot  # the place in the KV caches that the scheduler gave it
        self.cached = 0  # the tokens that the target's KV cache holds
        self.committed = 0  # This exceeds `cached` while accepted tokens wait to be decoded again.
        self.snapshot_at = 0  # A chunk of prefill must end here, so that a recurrent state can be saved.
        self.snapshots_due: list[int] = []  # the later values of `snapshot_at`, in order
        # These are the positions at which its first and last user turns begin, and the last one ends.
        self.turn_boundaries: list[int] = []
        self.shared_length = 0  # For a recurrent target, this is its longest prefix in any cached text.
        self.hints: list[int] = []  # text that the answer may copy, besides the prompt
        self.constraint = steering.constraint if steering else None
        self.overtaken = 0  # the passes in a row in which a later prompt's prefill went before its own
        self.is_recurrent = not model.can_roll_back
        self.greedy = sampling.temperature == 0
        self.cache_prompt = cache_prompt  # whether it may start from the prompt cache
        self.sampler = Sampler(model, sampling, prompt, fine, limit)
        self.error: Exception | None = None  # a failure that ended this sequence but not its pass
        self.tally = RoundCounters()
        self.finish_reason: FinishReason | None = None if len(prompt) < limit else "length"
        self._model = model
        self._processors = steering
        self._text = text
        self._limit = limit
        self._texts: list[str] = []  # one for each token of the answer
        self._delivered = 0

    @property
    def uncomputed(self) -> int:
        """The number of tokens to prefill before the last one, which is the root of the next tree."""
        return len(self.tokens) - 1 - self.cached

    @property
    def room(self) -> int:
        """The number of tokens that it may still generate."""
        return self._limit - len(self.tokens)

    @property
    def has_output(self) -> bool:
        return len(self.tokens) > self.prompt_length

    @property
    def is_decoding(self) -> bool:
        """Whether its prefill is over, so that it can take drafts."""
        return self.prompt_length <= self.committed == len(self.tokens) - 1

    @property
    def ended(self) -> bool:
        return self.finish_reason is not None or self.error is not None

    @property
    def stop_string(self) -> str | None:
        """The stop string that ended the answer, if one did."""
        return self._text.stop_string

    @property
    def top_k_needed(self) -> int:
        """The number of likeliest tokens that a draw depends on, or 0 if it needs all logits."""
        return 0 if self._processors and self._processors.needs_logits else self.sampler.top_k_needed

    def draw(self, context: Context, row: int) -> int:
        if self._processors:
            return self._processors.draw(self.sampler, context, row, self.tokens)
        return self.sampler.draw(context, row)

    def emit(self, token: int) -> None:
        """Appends a token that was drawn, and decides whether it ends the answer."""
        self.tokens.append(token)
        piece, is_full = self._model.in_answer(token), not self.room
        if self._processors and piece is not None:
            piece = self._processors.shown.get(token, piece)
        self._texts.append(self._text.feed(piece or b"", last=piece is None or is_full))
        if piece is None or self._text.stopped:
            self.finish_reason = "stop"
        elif is_full:
            self.finish_reason = "length"

    def take_piece(self) -> Piece:
        """Returns the output that is new since the last call."""
        start, self._delivered = self._delivered, len(self._texts)
        text, tokens = "".join(self._texts[start:]), self.tokens[self.prompt_length + start :]
        drafted = len(text) - len(self._texts[-1]) if tokens else 0
        return Piece(
            text,
            tokens,
            self._result(),
            drafted,
            self._processors.take_logprobs() if self._processors else (),
        )

    def _result(self) -> Result | None:
        if self.finish_reason is None:
            return None
        answer, stats = self.tokens[self.prompt_length :], self.tally.stats(self.prompt_length)
        return Result("".join(self._texts), answer, self.finish_reason, self.prompt_length, stats)
