"""This module records the target's own answers, against which drafters are then scored."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import cast

import numpy as np

from eagle3_gguf.config.sampling import Sampling
from eagle3_gguf.decoding.scheduler import Capacity, Scheduler
from eagle3_gguf.llama.batch import Batch, Rows
from eagle3_gguf.llama.target_context import TargetContext
from eagle3_gguf.loading.decoder import build_chain_decoder
from eagle3_gguf.loading.pair import ModelPair
from eagle3_gguf.loading.sizing import DecoderSizes, chain_shape
from eagle3_gguf.results import Result
from eagle3_gguf.text.prompter import Prompter

ANSWER_TOKENS = 192
PARALLEL_ANSWERS = 6
_CHUNK_TOKENS = 128


@dataclass(frozen=True)
class RecordedAnswer:
    """A prompt and its answer, with the target's hidden states for every token."""

    tokens: list[int]  # the prompt and the answer
    prompt_length: int
    taps: dict[int, Rows]  # the hidden states, by tap

    def features(self, taps: Sequence[int]) -> Rows:
        """Returns the hidden states of those taps side by side, with a row for each token."""
        nothing = np.empty((len(self.tokens), 0), np.float32)
        return np.concatenate([nothing, *[self.taps[tap] for tap in taps]], axis=1)


class Recorder:
    """Decodes plainly on an engine's own target, and records its hidden states. It closes with that model."""

    def __init__(self, prompter: Prompter, taps: Iterable[int], threads: int) -> None:
        self._prompter, model, cells = prompter, prompter.model, prompter.context_size
        pair = ModelPair(model, None)
        capacity = Capacity(parallel=PARALLEL_ANSWERS, slots=PARALLEL_ANSWERS, contexts=1)
        sizes = DecoderSizes(
            context_size=cells, threads=threads, capacity=capacity, shape=chain_shape(pair, 0)
        )
        self._plain = Scheduler(build_chain_decoder(pair, sizes), PARALLEL_ANSWERS, cells)
        self.context = TargetContext(
            model, cells=cells, batch_size=_CHUNK_TOKENS, threads=threads, taps=sorted(taps)
        )

    def answer(self, prompts: list[list[int]], max_tokens: int = ANSWER_TOKENS) -> list[Result]:
        """Answers the prompts greedily, in one batch."""
        start = partial(self._prompter.start, max_tokens=max_tokens, stop=None, cache_prompt=False)
        sequences = [start(prompt, Sampling(temperature=0)) for prompt in prompts]
        while waiting := [sequence for sequence in sequences if not sequence.ended]:
            self._plain.step(waiting)
        return [cast(Result, sequence.take_piece().result) for sequence in sequences]

    def sample(self, prompts: list[list[int]]) -> list[RecordedAnswer]:
        """Answers the prompts, and records each answer."""
        return [
            self.record(prompt, each.tokens)
            for prompt, each in zip(prompts, self.answer(prompts), strict=True)
        ]

    def record(self, prompt: list[int], answer: list[int]) -> RecordedAnswer:
        """Runs the target over a known prompt and answer, to collect their hidden states."""
        tokens, chunks = prompt + answer, []
        if not self.context.taps:
            return RecordedAnswer(tokens, len(prompt), {})
        self.context.truncate(0, 0)
        for start in range(0, len(tokens), _CHUNK_TOKENS):
            batch = Batch()
            batch.extend(tokens[start : start + _CHUNK_TOKENS], start, (0,), output=False)
            self.context.decode(batch)
            chunks.append(self.context.features(range(len(batch))))
        by_tap = np.split(np.concatenate(chunks), len(self.context.taps), axis=1)
        return RecordedAnswer(tokens, len(prompt), dict(zip(self.context.taps, by_tap, strict=True)))
