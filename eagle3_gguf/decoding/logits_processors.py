"""Draws tokens for requests that bias, constrain or inspect the logits."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from eagle3_convert.errors import Eagle3Error
from eagle3_gguf.decoding.reasoning_budget import BudgetKeeper, ReasoningBudget
from eagle3_gguf.llama.batch import Rows
from eagle3_gguf.llama.context import Context
from eagle3_gguf.llama.sampler import Sampler
from eagle3_gguf.results import Logprob

# A hook takes the tokens so far and the logits, as llama-cpp-python's hooks do.
Hook = Callable[[NDArray[np.int32], Rows], Any]

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity, and this is OpenAI's stand-in.


class Constraint(Protocol):
    """Says which tokens may come next, as a grammar does."""

    def allows(self, token: int) -> bool: ...

    def forbidden(self) -> NDArray[np.bool_]:
        """Returns for each token of the vocabulary whether it is ruled out."""

    def accept(self, token: int) -> None: ...


def _logprob(logits: Rows, token: int, count: int) -> Logprob:
    shifted = logits - logits.max()
    logprobs = np.fmax(shifted - np.log(np.exp(shifted).sum()), _LOWEST_LOGPROB)
    count = min(count, len(logits))
    best = np.argpartition(logprobs, -count)[-count:].tolist() if count else []
    likeliest = sorted(((each, float(logprobs[each])) for each in best), key=lambda pair: (-pair[1], pair[0]))
    return Logprob(token, float(logprobs[token]), likeliest)


@dataclass
class LogitsProcessors:
    """One sequence's biases, grammar and hooks. They see only accepted positions, never a draft."""

    bias: Mapping[int, float] = field(default_factory=dict)
    constraint: Constraint | None = None
    top_logprobs: int | None = None  # None records no logprobs at all.
    shown: Mapping[int, bytes] = field(default_factory=dict)  # control tokens that the answer prints
    edit_logits: Hook | None = None
    should_halt: Hook | None = None
    reasoning_budget: ReasoningBudget | None = None

    def __post_init__(self) -> None:
        self._logprobs: list[Logprob] = []
        self._biased = np.array(list(self.bias), np.intp)
        self._biases = np.array(list(self.bias.values()), np.float32)
        self._keeper = BudgetKeeper(self.reasoning_budget) if self.reasoning_budget else None
        hooks = (self.constraint, self.top_logprobs, self.edit_logits, self.should_halt)
        self.needs_logits = bool(self.bias) or any(hook is not None for hook in hooks)

    def draw(self, sampler: Sampler, context: Context, row: int, tokens: list[int]) -> int:
        forced = self._keeper.forced if self._keeper else None
        if self.needs_logits or forced is not None:
            token = self._draw_from_logits(sampler, context, row, tokens, forced)
        else:
            token = sampler.draw(context, row)
        if self._keeper:
            self._keeper.accept(token)
        return token

    def _draw_from_logits(
        self, sampler: Sampler, context: Context, row: int, tokens: list[int], forced: int | None
    ) -> int:
        original = context.logits(row)
        if self.should_halt and self.should_halt(np.array(tokens, np.int32), original):
            if not context.model.ending_tokens:
                raise Eagle3Error(
                    "stopping_criteria needs an EOS token, which this model lacks. Use stop instead."
                )
            return context.model.ending_tokens[0]
        logits = original.copy()
        logits[self._biased] += self._biases
        if self.edit_logits:
            edited = self.edit_logits(np.array(tokens, np.int32), logits)
            logits[:] = logits if edited is None else edited
        if forced is not None and (not self.constraint or self.constraint.allows(forced)):
            # It is still drawn, so that a seed gives the same text after it as in llama-server.
            logits[:] = -np.inf
            logits[forced] = 0.0
        token = _propose(sampler, logits)
        if self.constraint:
            # As in llama-server, the whole vocabulary is checked only if the free draw does not fit.
            if not self.constraint.allows(token):
                logits[self.constraint.forbidden()] = -np.inf
                token = _propose(sampler, logits)
            self.constraint.accept(token)
        sampler.accept(token)
        if self.top_logprobs is not None:
            self._logprobs.append(_logprob(original, token, self.top_logprobs))
        return token

    def take_logprobs(self) -> tuple[Logprob, ...]:
        taken, self._logprobs = self._logprobs, []
        return tuple(taken)


def _propose(sampler: Sampler, logits: Rows) -> int:
    if not np.isfinite(logits.max()):
        raise Eagle3Error("No token can come next. Loosen the grammar, logit_bias or ignore_eos.")
    token = sampler.propose(logits)
    # DRY's penalty can grow to infinity. If it rules out all that was allowed, the draw means nothing.
    return token if np.isfinite(logits[token]) else int(logits.argmax())
