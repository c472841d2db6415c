"""One prompt and its answer."""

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
    """Of the start that they have in common."""
    return next(compress(count(), map(ne, one, other)), min(len(one), len(other)))


class TokenSequence:
    """Owns its sampler and its stop state. `limit` bounds the prompt and the answer together."""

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
        self.slot = slot  # which share of the caches is its own
        self.cached = 0  # how many tokens the target's cache holds
        self.committed = 0  # how many it has read: more, after a branch that it did not keep
        self.snapshot_at = 0  # where a piece of its prompt must end, for a recurrent state to be saved
        self.is_recurrent = not model.can_roll_back
        self.greedy = sampling.temperature == 0
        self.cache_prompt = cache_prompt  # whether it may start from another's cache
        self.sampler = Sampler(model, sampling, prompt, fine, limit)
        self.error: Exception | None = None  # that ended it alone, while others in its pass went on
        self.tally = RoundCounters()
        self.finish_reason: FinishReason | None = None if len(prompt) < limit else "length"
        self._model = model
        self._steering = steering
        self._text = text
        self._limit = limit
        self._texts: list[str] = []  # one for each token of the answer
        self._delivered = 0

    @property
    def uncomputed(self) -> int:
        """Tokens that the target must read before the last one, which is the root of the next tree."""
        return len(self.tokens) - 1 - self.cached

    @property
    def room(self) -> int:
        return self._limit - len(self.tokens)

    @property
    def has_output(self) -> bool:
        return len(self.tokens) > self.prompt_length

    @property
    def is_decoding(self) -> bool:
        """Ready for a draft."""
        return self.prompt_length <= self.committed == len(self.tokens) - 1

    @property
    def ended(self) -> bool:
        return self.finish_reason is not None or self.error is not None

    @property
    def top_k_needed(self) -> int:
        """How many of the likeliest tokens decide a draw. With 0 it takes all the logits."""
        return 0 if self._steering and self._steering.needs_logits else self.sampler.top_k_needed

    def draw(self, context: Context, row: int) -> int:
        if self._steering:
            return self._steering.draw(self.sampler, context, row, self.tokens)
        return self.sampler.draw(context, row)

    def emit(self, token: int) -> None:
        self.tokens.append(token)
        piece, is_full = self._model.in_answer(token), not self.room
        if self._steering and piece is not None:
            piece = self._steering.shown.get(token, piece)
        self._texts.append(self._text.feed(piece or b"", last=piece is None or is_full))
        if piece is None or self._text.stopped:
            self.finish_reason = "stop"
        elif is_full:
            self.finish_reason = "length"

    def take_piece(self) -> Piece:
        """Whatever is new since the last call."""
        start, self._delivered = self._delivered, len(self._texts)
        text, tokens = "".join(self._texts[start:]), self.tokens[self.prompt_length + start :]
        drafted = len(text) - len(self._texts[-1]) if tokens else 0
        return Piece(
            text, tokens, self._result(), drafted, self._steering.take_logprobs() if self._steering else ()
        )

    def _result(self) -> Result | None:
        if self.finish_reason is None:
            return None
        answer, stats = self.tokens[self.prompt_length :], self.tally.stats(self.prompt_length)
        return Result("".join(self._texts), answer, self.finish_reason, self.prompt_length, stats)
