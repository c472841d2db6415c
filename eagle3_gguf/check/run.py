"""This module measures a target and its drafter within a time budget, and searches for faults."""

import logging
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, cast

from eagle3_convert.drafters.changes import can_change_rope_base
from eagle3_convert.drafters.overrides import NO_OVERRIDES, Overrides
from eagle3_convert.errors import Eagle3Error
from eagle3_convert.readers.gguf_header import read_header
from eagle3_convert.rewiring import rewire
from eagle3_gguf.check.recording import ANSWER_TOKENS, PARALLEL_ANSWERS, RecordedAnswer, Recorder
from eagle3_gguf.check.scoring import SCORED_DEPTH, AcceptanceScore, Scorer
from eagle3_gguf.check.suspects import Suspect, search, suspects_of
from eagle3_gguf.check.templates import other_template
from eagle3_gguf.decoding.statistics import NEAR_ZERO_ACCEPTANCE
from eagle3_gguf.drafters.registry import kind_of_file
from eagle3_gguf.text.prompt_files import PromptCase

if TYPE_CHECKING:
    from eagle3_gguf.engine import Engine

MAX_CASES = 200
# A large model overruns these budgets, since it always answers one timed prompt and one more batch.
_TIMING_SECONDS, _SAMPLING_SECONDS = 12, 12
_WARM_UP_TOKENS = 8
_MIN_POSITIONS = 200
_WEAK_ACCEPTANCE = 0.25  # for first guesses. The bundled drafter gets over half of them right.

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Findings:
    """The result of checking a target and its drafter."""

    score: AcceptanceScore
    plain_speed: float  # tokens a second without drafts
    speed: float  # tokens a second with drafts
    faults: list[Suspect] = field(default_factory=list)
    fix: Overrides = NO_OVERRIDES
    fixed: AcceptanceScore | None = None  # the score with the faults fixed
    template_remedy: str | None = None
    with_other_template: AcceptanceScore | None = None
    tried_rope: bool = True  # false if other RoPE bases could not be tried
    is_draft_model: bool = False  # whether the drafter is an ordinary model, which reads no hidden states

    @property
    def verdict(self) -> str:
        """The verdict, which is "mismatched", "faulty", "weak" or "sound"."""
        first_guesses = (self.with_other_template or self.fixed or self.score).by_depth[0]
        if first_guesses <= NEAR_ZERO_ACCEPTANCE:
            return "mismatched"
        if self.faults or self.template_remedy:
            return "faulty"
        return "weak" if first_guesses < _WEAK_ACCEPTANCE else "sound"


def interleave_tasks(cases: list[PromptCase]) -> list[PromptCase]:
    """Orders the first case of each task, then the second, so that a slow machine still covers every task."""
    tasks = [case.task for case in cases]
    return [
        cases[index]
        for index in sorted(range(len(cases)), key=lambda index: tasks[:index].count(tasks[index]))
    ]


def _measure_speeds(
    engine: "Engine", recorder: Recorder, prompts: list[list[int]]
) -> tuple[list[RecordedAnswer], float, float]:
    """Answers the first few prompts plainly and with drafts, in turn.

    Returns the recorded answers, the plain speed and the speed with drafts.
    """
    engine.generate(prompts[0], max_tokens=_WARM_UP_TOKENS, temperature=0)
    samples: list[RecordedAnswer] = []
    tokens, seconds, deadline = [0, 0], [1e-9, 1e-9], time.monotonic() + _TIMING_SECONDS
    for prompt in prompts:
        (plain,) = recorder.answer([prompt])
        for index, result in enumerate(
            (plain, engine.generate(prompt, max_tokens=ANSWER_TOKENS, temperature=0))
        ):
            tokens[index] += len(result.tokens) - 1
            seconds[index] += result.stats.seconds
        samples.append(recorder.record(prompt, plain.tokens))
        if time.monotonic() > deadline and tokens[0] > ANSWER_TOKENS / 2:
            break
    return samples, tokens[0] / seconds[0], tokens[1] / seconds[1]


def _record_answers(recorder: Recorder, prompts: list[list[int]], seconds: float) -> list[RecordedAnswer]:
    samples, deadline = [], time.monotonic() + seconds
    for first in range(0, len(prompts), PARALLEL_ANSWERS):
        samples += recorder.sample(prompts[first : first + PARALLEL_ANSWERS])
        if time.monotonic() > deadline:
            break
    return samples


def evaluate_pair(engine: "Engine", cases: list[PromptCase], *, draft_fp8_cache: bool = False) -> Findings:
    """Scores the engine's drafter on `cases`, then tries other settings and another chat template.

    `draft_fp8_cache` should be the value that the engine was given.
    """
    if (path := engine.draft_path) is None:
        raise Eagle3Error("There is no drafter to check. Give one with -md.")
    header, cases = read_header(path), interleave_tasks(cases[:MAX_CASES])
    suspects = suspects_of(header, engine.prompter.model)
    tap_lists = [
        kind_of_file(header, as_head=engine.prompter.model.has_head).taps(header),
        *(cast(tuple[int, ...], each.better) for each in suspects if each.setting == "taps"),
    ]
    recorder = Recorder(engine.prompter, {tap for taps in tap_lists for tap in taps}, engine.threads)
    scorer = Scorer(
        recorder.context, engine.layout.draft_gpu_layers, engine.threads,
        min(engine.draft_window, engine.ctx_size), engine.layout.draft_placement, draft_fp8_cache,
    )  # fmt: skip

    logger.info("Answering prompts, with and without drafts")
    prompts = [engine.tokenize(case.prompt) for case in cases]
    samples, plain_speed, speed = _measure_speeds(engine, recorder, prompts)
    samples += _record_answers(recorder, prompts[len(samples) :], _SAMPLING_SECONDS)
    if sum(len(each.tokens) - each.prompt_length - SCORED_DEPTH for each in samples) < _MIN_POSITIONS:
        raise Eagle3Error(
            f"The answers come to under {_MIN_POSITIONS} tokens, too few to judge by. Give more --prompts, "
            "or check the model's chat template."
        )
    logger.info("Trying %d other settings of the drafter", len(suspects))
    first = scorer.score(path, samples)
    with tempfile.TemporaryDirectory() as folder:

        def score(overrides: Overrides, answers: list[RecordedAnswer] = samples) -> AcceptanceScore:
            # Other taps need no copy of the file, which may be large.
            if overrides == Overrides(overrides.taps):
                return scorer.score(path, answers, overrides.taps)
            rewire(path, variant := Path(folder, "variant.gguf"), overrides)
            return scorer.score(variant, answers)

        faults, fix, best = search(suspects, score, first)
        remedy = template_score = None
        if other := other_template(engine.prompter):
            logger.info("Trying another chat template")
            prompts = [other.prompter.tokenize(case.prompt) for case in cases[: len(samples)]]
            template_score = score(
                fix, _record_answers(recorder, prompts, _TIMING_SECONDS + _SAMPLING_SECONDS)
            )
            remedy = other.remedy if template_score.beats(best, same_answers=False) else None
    return Findings(
        first,
        plain_speed,
        speed,
        faults,
        fix,
        best if faults else None,
        remedy,
        template_score if remedy else None,
        can_change_rope_base(header) or not suspects,
        is_draft_model=not tap_lists[0],
    )
