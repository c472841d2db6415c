"""This module has the target answer many prompts at once, and records its outputs for every token.

Scheduling, the prompt cache and sampling are those of ordinary generation, with no drafter.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import cast

import numpy as np

from eagle3_convert.errors import Eagle3Error
from eagle3_gguf.config.limits import MAX_SEED
from eagle3_gguf.config.sampling import Sampling
from eagle3_gguf.decoding.loop import Decoder
from eagle3_gguf.decoding.planning.chain_planner import ChainPlanner
from eagle3_gguf.decoding.scheduler import Scheduler
from eagle3_gguf.decoding.sequence import TokenSequence
from eagle3_gguf.decoding.stopping import StoppingText
from eagle3_gguf.decoding.verify import Target, Verified
from eagle3_gguf.llama.batch import Rows
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.llama.sampler import Sampler
from eagle3_gguf.llama.target_context import TargetContext
from eagle3_gguf.loading.sizing import choose_capacity
from eagle3_gguf.system.memory import available_memory
from eagle3_gguf.training.questions import MAX_QUESTION, Question
from eagle3_gguf.training.samples import LABELS, TokenRows, TrainingSample

# At this temperature answers vary and seldom loop, and they still resemble the ones that users get.
_ANSWER_TEMPERATURE = 0.6
_QUESTION_TEMPERATURE = 1.0
_CPU_SLOTS, _GPU_SLOTS, _RECURRENT_SLOTS = 48, 128, 8
MIN_RUNNING = 8  # Fewer sequences than this would make the passes inefficient.
_MEAN_CELLS_PER_SLOT = 384


def _sampling(temperature: float, seed: int) -> Sampling:
    """Returns settings that draw only among the tokens which are stored as labels."""
    return Sampling(temperature, top_k=LABELS, top_p=1.0, min_p=0.0, seed=seed)


class _RecordedSequence(TokenSequence):
    """A question and its answer, with the target's outputs for the tokens that it has decoded so far.

    If the question has a `closing`, the sequence first generates the rest of the question.
    """

    def __init__(self, model: LlamaModel, question: Question, longest_answer: int, seed: int) -> None:
        self.key, self.closing = question.key, question.closing
        self.max_length = question.longest + longest_answer
        self.record_parts: list[TokenRows] = []
        self.longest_question = MAX_QUESTION
        self._longest_answer = longest_answer
        # The seeds follow from the question, so that its answer does not depend on where a run resumed.
        seeds = (np.random.SeedSequence([seed, self.key]).generate_state(2) % MAX_SEED).tolist()
        self._answer_sampling = _sampling(_ANSWER_TEMPERATURE, seeds[0])
        sampling = _sampling(_QUESTION_TEMPERATURE, seeds[1]) if self.closing else self._answer_sampling
        # A recurrent state cannot roll back to a common prefix, so its snapshots would be wasted.
        super().__init__(
            model,
            question.tokens,
            sampling,
            StoppingText(),
            self.max_length,
            cache_prompt=model.can_roll_back,
        )

    def emit(self, token: int) -> None:
        """Appends the token, unless it ends the question or the answer. A sample leaves such a token out."""
        model, most = self._model, self.longest_question if self.closing else self._longest_answer
        # Some templates end the user's turn with a control token that does not end an answer.
        ends = model.ends_answer(token) or (token in self.closing and not model.piece(token))
        if len(self.tokens) - self.prompt_length < most and not ends:
            self.tokens.append(token)
        elif self.closing:
            self.tokens += self.closing
            self.prompt_length, self.closing = len(self.tokens), []
            self.sampler = Sampler(model, self._answer_sampling, self.tokens)
        else:
            self.finish_reason = "stop" if ends else "length"

    def record(self) -> TokenRows:
        if len(self.record_parts) > 1:
            self.record_parts = [TokenRows.join(self.record_parts)]
        return self.record_parts[0]

    def sample(self) -> TrainingSample:
        return TrainingSample(self.record(), self.prompt_length, self.key)


class _RecordingDecoder(Decoder):
    """A decoder that gives a sequence the record of a prefix along with that prefix's KV cells."""

    def restart(self, sequence: TokenSequence, previous: TokenSequence | None = None) -> None:
        super().restart(sequence, previous)
        reused = [cast(_RecordedSequence, previous).record()[: sequence.cached]] if sequence.cached else []
        cast(_RecordedSequence, sequence).record_parts = reused


def _largest_context(
    model: LlamaModel, taps: Sequence[int], slots: int, threads: int, cells: int, *, least: int
) -> tuple[TargetContext, int]:
    """Returns a context and the size of its KV cache, which is halved until it fits a GPU's memory."""
    batch_size = max(2 * slots, 64)
    try:
        context = TargetContext(
            model,
            cells=cells,
            lanes=slots,
            batch_size=batch_size,
            threads=threads,
            taps=taps,
            all_logits=True,
        )
    except Eagle3Error:
        if not model.offloaded or cells == least:
            raise
        return _largest_context(model, taps, slots, threads, max(cells // 2, least), least=least)
    return context, cells


class Answerer:
    """Answers `questions` one pass at a time, and returns each answer as a training sample.

    Each question and its answer must fit in `context` tokens. The answerer closes with the model.
    """

    def __init__(
        self, model: LlamaModel, taps: Sequence[int], questions: Iterable[Question], *, context: int,
        longest_answer: int, threads: int, seed: int = 0,
    ) -> None:  # fmt: skip
        wanted = (_GPU_SLOTS if model.offloaded else _CPU_SLOTS) if model.can_roll_back else _RECURRENT_SLOTS
        self._slots = slots = choose_capacity(model, list(taps), wanted).parallel
        affordable = available_memory() / 4 / max(model.cache_bytes_per_token, 1)
        cells = max(int(min(slots * _MEAN_CELLS_PER_SLOT, affordable)), context)
        self.context, self._cells = _largest_context(model, taps, slots, threads, cells, least=context)
        planner = ChainPlanner(None, 0, self.context.batch_size)
        decoder = _RecordingDecoder(Target(self.context, slots), None, planner, observer=self._observe)
        self._scheduler = Scheduler(decoder, slots, self._cells)
        # No question is started while the running ones could grow to more tokens than this.
        self.most_in_flight = math.inf
        self._questions, self._longest_answer, self._seed = iter(questions), longest_answer, seed
        self._next = next(self._questions, None)
        self._running: list[_RecordedSequence] = []
        # These describe the current pass: each sequence's rows in it, and each row's token and logits.
        self._spans: list[tuple[_RecordedSequence, slice]] = []
        self._tokens: list[int] = []
        self._logits: list[Rows] = []
        self._admit()

    @property
    def done(self) -> bool:
        return self._next is None and not self._running

    @property
    def tokens_in_flight(self) -> int:
        """The number of tokens that have been recorded for unfinished samples."""
        return sum(sequence.cached for sequence in self._running)

    @property
    def most_in_a_step(self) -> int:
        """The most tokens that the next step can record: a batch, and prefixes from the prompt cache."""
        return self.context.batch_size + sum(len(each.tokens) for each in self._running if not each.cached)

    def answers_under_way(self, least: int) -> int:
        """Returns how many unfinished answers have at least `least` recorded tokens."""
        return sum(not each.closing and each.cached - each.prompt_length >= least for each in self._running)

    def close_questions(self) -> None:
        """Ends the questions that the target is writing at their next token, so that their answers start."""
        for sequence in self._running:
            sequence.longest_question = 0

    def stop_starting(self, total: int) -> None:
        """Starts no more questions, except to bring the running ones up to `total`."""
        rest = itertools.chain([self._next] if self._next else [], self._questions)
        self._questions = itertools.islice(rest, max(total - len(self._running), 0))
        self._next = next(self._questions, None)

    def unfinished(self) -> list[TrainingSample]:
        """Returns the answers that are under way, as far as they have come."""
        samples = [each.sample() for each in self._running if each.record_parts and not each.closing]
        return [sample for sample in samples if len(sample.record) > sample.prompt_length]

    def step(self) -> list[TrainingSample]:
        """Runs one pass, and returns the answers that it finishes."""
        self._spans, self._tokens, self._logits = [], [], []
        for sequence in self._scheduler.step(list(self._running)):
            if sequence.error:
                raise sequence.error
        self._record_pass()
        finished = [sequence.sample() for sequence in self._running if sequence.ended]
        self._running = [sequence for sequence in self._running if not sequence.ended]
        self._admit()  # Doing this ahead of the next step lets `most_in_a_step` count the newcomers.
        return finished

    def _admit(self) -> None:
        """Starts questions while the KV cache has room for all running sequences at their longest.

        The scheduler therefore never has to evict a running sequence, and every one of them can finish.
        """
        while self._next and len(self._running) < self._slots:
            reserved = sum(sequence.max_length for sequence in self._running)
            to_decode = sum(len(sequence.tokens) - sequence.cached for sequence in self._running)
            if self._running and (
                reserved + self._next.longest + self._longest_answer > self._cells
                or to_decode >= self.context.batch_size
                or (reserved > self.most_in_flight and len(self._running) >= MIN_RUNNING)
            ):
                return
            self._running.append(
                _RecordedSequence(self.context.model, self._next, self._longest_answer, self._seed)
            )
            self._next = next(self._questions, None)

    def _observe(self, verified: Verified) -> None:
        """Notes one sequence's rows of the pass, and checks their logits before the sampler sees them."""
        plan, first = verified.plan, len(self._tokens)
        rows, position = range(first, first + plan.size), verified.root_position - plan.reading
        logits = [self.context.logits(row) for row in rows]
        self._require_finite(all(math.isfinite(row.max()) for row in logits))
        self._spans.append((cast(_RecordedSequence, plan.sequence), slice(rows.start, rows.stop)))
        self._tokens += plan.sequence.tokens[position : position + plan.size]
        self._logits += logits

    def _record_pass(self) -> None:
        """Quantises the outputs of the whole pass at once, and gives each sequence its rows."""
        features = self.context.features(range(len(self._tokens)))
        self._require_finite(bool(np.isfinite(features).all()))
        record = TokenRows.of(self._tokens, features, self.context.model.width, self._logits)
        for sequence, rows in self._spans:
            sequence.record_parts.append(record[rows])

    def _require_finite(self, is_finite: bool) -> None:
        if not is_finite:
            raise Eagle3Error(
                f"{self.context.model.header.name} computes NaN or infinity, so nothing can be learnt from "
                "it. Download or convert it again."
            )
