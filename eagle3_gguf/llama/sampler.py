"""llama.cpp's samplers, chained in llama-server's order."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from eagle3_gguf.llama.context import Context
from eagle3_gguf.llama.handle import Handle
from eagle3_gguf.llama.library import lib
from eagle3_gguf.llama.model import Model
from eagle3_gguf.settings import MAX_SEED, Sampling

PENALTY_WINDOW = 64


def _stages(model: Model, sampling: Sampling) -> Iterator[Any]:
    if suppressed := model.suppressed_tokens():
        biases = (lib.llama_logit_bias * len(suppressed))(*((token, -math.inf) for token in suppressed))
        yield lib.llama_sampler_init_logit_bias(model.vocabulary_size, len(biases), biases)
    if sampling.repeat_penalty != 1:
        yield lib.llama_sampler_init_penalties(
            model.vocabulary_size, PENALTY_WINDOW, sampling.repeat_penalty, 0, 0
        )
    if sampling.temperature == 0:
        yield lib.llama_sampler_init_greedy()
        return
    yield lib.llama_sampler_init_top_k(sampling.top_k)
    yield lib.llama_sampler_init_top_p(sampling.top_p, 1)
    yield lib.llama_sampler_init_min_p(sampling.min_p, 1)
    # Below this the division overflows, and the draw is greedy long before.
    yield lib.llama_sampler_init_temp(max(sampling.temperature, 1e-20))
    yield lib.llama_sampler_init_dist(MAX_SEED if sampling.seed in (None, -1) else sampling.seed)


class Sampler(Handle):
    def __init__(self, model: Model, sampling: Sampling, prompt: Sequence[int]) -> None:
        chain = lib.llama_sampler_chain_init(lib.llama_sampler_chain_default_params())
        super().__init__(chain, lib.llama_sampler_free)
        # llama.cpp would first copy the whole vocabulary into records, only to search them.
        self._takes_best = (
            sampling.temperature == 0 and sampling.repeat_penalty == 1 and not model.suppressed_tokens()
        )
        for stage in _stages(model, sampling):
            lib.llama_sampler_chain_add(chain, stage)
        for token in prompt[-PENALTY_WINDOW:]:
            lib.llama_sampler_accept(chain, token)

    def draw(self, context: Context, row: int) -> int:
        """Draw a token from a row of the last pass, and count it towards the penalties."""
        if self._takes_best and not self.closed:
            return context.best_token(row)
        context.check_output(row)
        return int(context.clock.call(lib.llama_sampler_sample, self.pointer, context.pointer, row))
