"""Has the target answer many prompts at once, and records every token that it reads or writes."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from eagle3_convert.errors import Eagle3Error
from eagle3_gguf.decoding.sequence import common_prefix_length
from eagle3_gguf.llama.batch import Batch
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.llama.target_context import TargetContext, taps_needing_hook
from eagle3_gguf.system.memory import available_memory
from eagle3_gguf.training.questions import MAX_QUESTION, Question
from eagle3_gguf.training.samples import TokenRows, TrainingSample

# Warm enough that answers vary and seldom loop, and cool enough to resemble what people get.
_TEMPERATURE = 0.6
_CPU_LANES, _GPU_LANES, _RECURRENT_LANES = 48, 128, 8
_LEAST_LANES = 8
_CELLS_FOR_A_LANE = 384  # on average


@dataclass
class _Lane:
    index: int
    tokens: list[int] = field(default_factory=list)
    parts: list[TokenRows] = field(default_factory=list)
    cached: int = 0
    prompt_length: int = 0
    limit: int = 0  # the cells set aside for it, while it runs
    key: int = 0
    closing: list[int] = field(default_factory=list)  # while the target writes the question
    random: np.random.Generator = field(default_factory=np.random.default_rng)

    def sample(self) -> TrainingSample:
        self.parts = [TokenRows.join(self.parts)]
        return TrainingSample(self.parts[0], self.prompt_length, self.key)


def _largest_context(
    model: LlamaModel, taps: Sequence[int], lanes: int, threads: int, cells: int, *, least: int
) -> tuple[TargetContext, int]:
    """And its cells. A GPU's memory is only known by trying."""
    size = max(2 * lanes, 64)
    try:
        context = TargetContext(
            model, cells=cells, lanes=lanes, batch_size=size, outputs=size, threads=threads, taps=taps
        )
    except Eagle3Error:
        if not model.offloaded or cells == least:
            raise
        return _largest_context(model, taps, lanes, threads, max(cells // 2, least), least=least)
    return context, cells


class Answerer:
    """Each question and its answer must fit in `context`. It closes with the model."""

    def __init__(
        self, model: LlamaModel, taps: Sequence[int], questions: Iterable[Question], *, context: int,
        longest_answer: int, threads: int, seed: int = 0,
    ) -> None:  # fmt: skip
        lanes = _GPU_LANES if model.offloaded else _CPU_LANES
        if not model.can_roll_back:
            # llama.cpp reorders the rows of recurrent sequences, and the callback can't tell how.
            lanes = 1 if taps_needing_hook(model, taps) else _RECURRENT_LANES
        affordable = available_memory() / 4 / max(model.cache_bytes_per_token, 1)
        cells = max(int(min(lanes * _CELLS_FOR_A_LANE, affordable)), context)
        self.context, self._cells = _largest_context(model, taps, lanes, threads, cells, least=context)
        # In tokens. A few lanes run whatever it is, to keep the passes efficient.
        self.most_in_flight = math.inf
        self._questions, self._longest_answer, self._seed = iter(questions), longest_answer, seed
        self._next = next(self._questions, None)
        self._idle = [_Lane(index) for index in reversed(range(lanes))]
        self._running: list[_Lane] = []  # oldest first, so that those still reading come last

    @property
    def done(self) -> bool:
        return self._next is None and not self._running

    @property
    def tokens_in_flight(self) -> int:
        return sum(lane.cached for lane in self._running)

    @property
    def most_in_a_step(self) -> int:
        return self.context.batch_size + sum(lane.cached for lane in self._idle)

    def unfinished(self) -> list[TrainingSample]:
        """The answers under way, as far as they have come."""
        return [
            lane.sample() for lane in self._running if lane.cached > lane.prompt_length and not lane.closing
        ]

    def step(self) -> list[TrainingSample]:
        """One pass. Returns the answers that it ends."""
        self._admit()
        context, batch = self.context, Batch()
        served = []
        for lane in self._running:
            if piece := lane.tokens[lane.cached :][: context.batch_size - len(batch)]:
                served.append((lane, slice(len(batch), len(batch) + len(piece))))
                batch.extend(piece, lane.cached, (lane.index,), output=True)
                batch.shares.append((len(piece), lane.cached))
        context.decode(batch)
        context.wait()
        record = self._record(batch)
        return [sample for lane, rows in served if (sample := self._advance(lane, record[rows]))]

    def _record(self, batch: Batch) -> TokenRows:
        context, rows = self.context, range(len(batch))
        features, logits = context.features(rows), [context.logits(row) for row in rows]
        if not (np.isfinite(features).all() and np.isfinite([row.max() for row in logits]).all()):
            raise Eagle3Error(
                f"{context.model.header.name} computes NaN or infinity, so nothing can be learnt from it. "
                "Download or convert it again."
            )
        return TokenRows.of(batch.tokens, features, context.model.width, logits)

    def _admit(self) -> None:
        while self._next and self._idle:
            limit = self._next.longest + self._longest_answer
            unread = sum(len(lane.tokens) - lane.cached for lane in self._running)
            taken = sum(lane.limit for lane in self._running) + sum(lane.cached for lane in self._idle[:-1])
            if unread >= self.context.batch_size or (
                taken > self.most_in_flight and len(self._running) >= _LEAST_LANES
            ):
                return
            if taken + limit <= self._cells:
                self._start(self._idle.pop(), self._next, limit)
                self._next = next(self._questions, None)
            elif cached := [lane for lane in self._idle[:-1] if lane.cached]:
                self._keep(cached[0], 0)
            else:
                return

    def _start(self, lane: _Lane, question: Question, limit: int) -> None:
        prompt = question.tokens
        # Prompts start alike, with the template and a system text, and the lane has read that already.
        shared = common_prefix_length(lane.tokens[: lane.cached], prompt[:-1])
        self._keep(lane, shared if self.context.can_return_to(lane.index, shared) else 0)
        lane.tokens, lane.prompt_length, lane.limit = list(prompt), len(prompt), limit
        lane.key, lane.closing = question.key, question.closing
        lane.random = np.random.default_rng([self._seed, lane.key])
        self._running.append(lane)

    def _keep(self, lane: _Lane, length: int) -> None:
        self.context.truncate(lane.index, length)
        lane.cached, lane.parts = length, [lane.parts[0][:length]] if length else []

    def _advance(self, lane: _Lane, record: TokenRows) -> TrainingSample | None:
        lane.parts.append(record)
        lane.cached += len(record)
        if lane.cached < len(lane.tokens):
            return None
        weights = record.probabilities[-1].astype(np.float64) ** (1 if lane.closing else 1 / _TEMPERATURE)
        token = int(lane.random.choice(record.labels[-1], p=weights / weights.sum()))
        most = MAX_QUESTION if lane.closing else self._longest_answer
        model = self.context.model
        # Some templates end the user's turn with a control token that does not end an answer.
        ends = model.ends_answer(token) or (token in lane.closing and not model.piece(token))
        if lane.cached - lane.prompt_length < most and not ends:
            lane.tokens.append(token)
            return None
        if lane.closing:
            lane.tokens += lane.closing
            lane.prompt_length, lane.closing = len(lane.tokens), []
            return None
        self._running = [other for other in self._running if other is not lane]
        self._idle.append(lane)
        return lane.sample()
