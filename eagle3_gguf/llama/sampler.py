"""llama.cpp's samplers, chained in llama-server's order."""

import ctypes
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from eagle3_gguf.config.limits import MAX_CONTEXT, MAX_SEED
from eagle3_gguf.config.sampling import ExtraSampling, Sampling
from eagle3_gguf.llama.batch import Rows
from eagle3_gguf.llama.context import Context
from eagle3_gguf.llama.device_outputs import MAX_TOP_K
from eagle3_gguf.llama.handle import Handle
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.process.library import lib

_MIROSTAT_ESTIMATE = 100  # Mirostat 1 fits its model to this many tokens, as in llama-server.


def _window(last_n: int, limit: int) -> int:
    """Returns how many recent tokens a penalty keeps. llama.cpp allocates room for them all at once."""
    return limit if last_n < 0 else min(last_n, limit)


def _dry_stage(model: LlamaModel, sampling: Sampling, window: int) -> Any:
    breakers = [text.encode() for text in sampling.dry_sequence_breakers]
    return lib.llama_sampler_init_dry(
        lib.llama_model_get_vocab(model.pointer),
        sampling.dry_multiplier,
        sampling.dry_base,
        sampling.dry_allowed_length,
        window,
        (ctypes.c_char_p * len(breakers))(*breakers),
        len(breakers),
    )


def _truncating_stages(sampling: Sampling, fine: ExtraSampling, seed: int) -> Iterator[Any]:
    yield lib.llama_sampler_init_top_n_sigma(sampling.top_n_sigma)
    yield lib.llama_sampler_init_top_k(sampling.top_k)
    if fine.typical_p < 1:
        yield lib.llama_sampler_init_typical(fine.typical_p, 1)
    yield lib.llama_sampler_init_top_p(sampling.top_p, 1)
    yield lib.llama_sampler_init_min_p(sampling.min_p, 1)
    # XTC keeps the last token that reaches its threshold, which at 0 could be one that was ruled out.
    yield lib.llama_sampler_init_xtc(sampling.xtc_probability, max(sampling.xtc_threshold, 1e-30), 1, seed)


def _choosing_stages(model: LlamaModel, sampling: Sampling, fine: ExtraSampling, seed: int) -> Iterator[Any]:
    if sampling.temperature == 0:
        yield lib.llama_sampler_init_greedy()
        return
    # Below this the division overflows, and the draw is greedy long before.
    yield lib.llama_sampler_init_temp(max(sampling.temperature, 1e-20))
    aims = (seed, fine.mirostat_tau, fine.mirostat_eta)
    if fine.mirostat == 1:
        yield lib.llama_sampler_init_mirostat(model.vocabulary_size, *aims, _MIROSTAT_ESTIMATE)
    elif fine.mirostat == 2:
        yield lib.llama_sampler_init_mirostat_v2(*aims)
    else:
        yield lib.llama_sampler_init_dist(seed)


@lru_cache(maxsize=4)
def _blank_records(count: int) -> NDArray[Any]:
    """Returns llama.cpp's `llama_token_data` for every token, with the ids filled in."""
    records = np.zeros(count, [("id", np.int32), ("logit", np.float32), ("p", np.float32)])
    records["id"] = np.arange(count)
    return records.view(np.uint8)  # NumPy copies plain bytes far faster than records.


class Sampler(Handle):
    """The chain of samplers of one sequence. `limit` bounds its prompt and its answer together."""

    def __init__(
        self, model: LlamaModel, sampling: Sampling, prompt: Sequence[int], fine: ExtraSampling | None = None,
        limit: int = MAX_CONTEXT,
    ) -> None:  # fmt: skip
        chain = lib.llama_sampler_chain_init(lib.llama_sampler_chain_default_params())
        super().__init__(chain, lib.llama_sampler_free)
        fine, stages = fine or ExtraSampling(), []
        if suppressed := model.suppressed_tokens():
            biases = (lib.llama_logit_bias * len(suppressed))(*((token, -math.inf) for token in suppressed))
            stages.append(lib.llama_sampler_init_logit_bias(model.vocabulary_size, len(biases), biases))
        penalties = (sampling.repeat_penalty, fine.frequency_penalty, fine.presence_penalty)
        if window := _window(fine.repeat_last_n, limit) if penalties != (1, 0, 0) else 0:
            stages.append(lib.llama_sampler_init_penalties(model.vocabulary_size, window, *penalties))
        has_dry = sampling.dry_multiplier > 0 and not fine.mirostat
        if dry_window := _window(sampling.dry_penalty_last_n, limit) if has_dry else 0:
            stages.append(_dry_stage(model, sampling, dry_window))
        # A greedy draw needs no truncation, unless XTC may remove the likeliest token.
        truncates = not fine.mirostat and (sampling.temperature > 0 or sampling.xtc_probability > 0)
        # llama.cpp would first copy the whole vocabulary into records, only to search them.
        self._takes_best = sampling.temperature == 0 and not (stages or truncates)
        starts_with_top_k = truncates and not stages and sampling.top_n_sigma <= 0
        is_ranked = starts_with_top_k and 0 < sampling.top_k <= MAX_TOP_K
        # A draw depends on this many of the likeliest tokens, or with 0 on all of them.
        self.top_k_needed = 1 if self._takes_best else max(sampling.top_k, 2) if is_ranked else 0
        seed = MAX_SEED if sampling.seed is None or sampling.seed == -1 else sampling.seed
        stages += _truncating_stages(sampling, fine, seed) if truncates else ()
        for stage in (*stages, *_choosing_stages(model, sampling, fine, seed)):
            lib.llama_sampler_chain_add(chain, stage)
        for token in prompt[max(len(prompt) - max(window, dry_window), 0) :]:
            self.accept(token)

    def draw(self, context: Context, row: int) -> int:
        """Draws a token from a row of the last pass, and counts it towards the penalties."""
        if self._takes_best and not self.closed:
            return context.best_token(row)
        if self.top_k_needed and (top := context.top_k(row, self.top_k_needed)):
            self.accept(token := self._apply(top.logits, top.tokens))
            return token
        context.fetch_logits(row)
        return int(context.clock.call(lib.llama_sampler_sample, self.pointer, context.pointer, row))

    def propose(self, logits: Rows) -> int:
        """Draws a token without counting it. At least one logit must be finite."""
        return int(logits.argmax()) if self._takes_best else self._apply(logits)

    def _apply(self, logits: Rows, tokens: NDArray[np.int32] | None = None) -> int:
        records = _blank_records(len(logits)).copy().view(np.int32).reshape(-1, 3)
        if tokens is not None:
            records[:, 0] = tokens
        records.view(np.float32)[:, 1] = logits
        data = records.ctypes.data_as(ctypes.POINTER(lib.llama_token_data))
        candidates = lib.llama_token_data_array(data, len(logits), -1, False)
        lib.llama_sampler_apply(self.pointer, ctypes.byref(candidates))
        return int(candidates.data[candidates.selected].id)

    def accept(self, token: int) -> None:
        """Counts a token towards the penalties."""
        lib.llama_sampler_accept(self.pointer, token)
