"""This module is the first stage: it fills a folder of shards until the prompts, time or disk run out."""

import logging
import math
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from time import monotonic

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.files.inputs import describe_size
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.text.prompt_files import PromptCase
from eagle3_gguf.text.prompter import Prompter
from eagle3_gguf.training.generation import Answerer
from eagle3_gguf.training.progress import Ticker, duration
from eagle3_gguf.training.questions import from_cases, invented
from eagle3_gguf.training.recipe import Recipe
from eagle3_gguf.training.samples import MIN_SAMPLES, TrainingSample, bytes_per_token
from eagle3_gguf.training.shards import ShardFolder

SHARD_SECONDS = 60.0
_MAX_SECONDS_IN_FLIGHT = 180  # the work on unfinished answers, which a kill would lose
_SHORTEST_ANSWER = 8  # Collecting does not end before a fit has enough answers of this many tokens.
_SHARD_BYTES = 128e6
_ESTIMATE_SECONDS = 5
_SPARE_DISK = 1e9  # bytes kept free for the fit and its outputs

logger = logging.getLogger(__name__)


def _budgets_left(data: ShardFolder, recipe: Recipe, width: int) -> dict[str, float]:
    """Returns the seconds and the bytes that remain, each under the flag that sets its budget."""
    used = data.tokens * bytes_per_token(len(data.origin.taps), width)
    return {
        "--collect-minutes": 60 * recipe.collect_minutes - data.seconds,
        "--disk-gb": 1e9 * recipe.disk_gb - used,
    }


@dataclass(frozen=True)
class _Allowance:
    """The time and the tokens that this run may add to the folder."""

    seconds: float
    tokens: float
    token_bytes: int

    @classmethod
    def of(cls, data: ShardFolder, recipe: Recipe, width: int) -> "_Allowance":
        token_bytes = bytes_per_token(len(data.origin.taps), width)
        seconds, room = _budgets_left(data, recipe, width).values()
        free = shutil.disk_usage(data.folder).free
        if seconds > 0 and room > (spare := max(free - _SPARE_DISK, free / 2)):
            logger.warning(
                "The disk has %s free, so the shards get %s of it.", describe_size(free), describe_size(spare)
            )
            room = spare
        return cls(seconds, room / token_bytes, token_bytes)

    def announce(self, speed: float, expected_tokens: float) -> None:
        """Logs the time and the disk space that collecting should take at `speed` tokens a second."""
        limits = {
            "--collect-minutes": self.seconds * speed,
            "--disk-gb": self.tokens,
            "the prompts": expected_tokens,
        }
        cause, tokens = min(limits.items(), key=lambda limit: limit[1])
        logger.info(
            "At %.0f tokens a second it will need about %s and %s of disk, for %s tokens. The limit is %s.",
            speed,
            duration(tokens / speed),
            describe_size(tokens * self.token_bytes),
            f"{tokens:,.0f}",
            cause,
        )


def has_room(data: ShardFolder, recipe: Recipe, width: int) -> bool:
    """Returns whether the budgets allow more collecting, and logs what the folder already holds."""
    left = _budgets_left(data, recipe, width)
    spent = " and ".join(flag for flag, amount in left.items() if amount <= 0)
    if data.shards:
        advice = f" Raise {spent} to collect more." if spent else ""
        logger.info(
            "%s holds %s tokens from %s.%s", data.folder, f"{data.tokens:,}", duration(data.seconds), advice
        )
    return not spent


def collect(
    model: LlamaModel, cases: Sequence[PromptCase] | None, data: ShardFolder, recipe: Recipe, threads: int
) -> None:
    """Adds the target's answers to `data`. With no `cases`, the target writes its own prompts."""
    context = min(recipe.ctx_size, model.trained_context)
    if (longest := context - recipe.max_tokens) < 1:
        raise Eagle3Error(f"-n {recipe.max_tokens} leaves no room in a context of {context}. Lower it.")
    prompter, answered = Prompter(model, context), data.keys
    questions = (
        invented(prompter, longest, recipe.seed, answered)
        if cases is None
        else from_cases(prompter, cases, longest, recipe.seed, answered)
    )
    answerer = Answerer(
        model, data.origin.taps, questions, context=context, longest_answer=recipe.max_tokens,
        threads=threads, seed=recipe.seed,
    )  # fmt: skip
    # The estimate assumes four characters a token, a template, and answers that mostly reach their limit.
    sizes = (min(len(str(case.prompt)) / 4 + 30, longest) + 0.8 * recipe.max_tokens for case in cases or ())
    expected_tokens = max(sum(sizes) - data.tokens, 1) if cases else math.inf
    if not answerer.done:
        _fill_shards(answerer, data, _Allowance.of(data, recipe, model.width), expected_tokens)
    elif data.shards:
        logger.info("Every prompt that fits has been answered. To collect more, add prompts.")


def _fill_shards(
    answerer: Answerer, data: ShardFolder, allowance: _Allowance, expected_tokens: float
) -> None:
    logger.info(
        "Collecting the target's answers in %s, for at most %s and %s.",
        data.folder, duration(allowance.seconds), describe_size(allowance.tokens * allowance.token_bytes),
    )  # fmt: skip
    before, started = data.tokens, monotonic()
    saved, finished, announced, ticker = started, 0, False, Ticker()
    waiting: list[TrainingSample] = []
    answers, is_overtime = data.answers, False
    # Starting more answers than the time can finish would spend it on their prompts.
    seconds_in_flight = min(allowance.seconds, _MAX_SECONDS_IN_FLIGHT)
    try:
        while not answerer.done:
            waiting += (ended := answerer.step())
            finished += sum(len(sample.record) for sample in ended)
            now, tokens = monotonic(), finished + answerer.tokens_in_flight
            answers += sum(len(sample.record) > sample.prompt_length for sample in ended)
            can_fit = answers + answerer.answers_under_way(_SHORTEST_ANSWER) >= MIN_SAMPLES
            is_late = now - started >= allowance.seconds
            if (is_late and can_fit) or tokens + answerer.most_in_a_step > allowance.tokens:
                break
            if not can_fit and now - started >= allowance.seconds / 2:
                answerer.close_questions()
            if is_late and not is_overtime:
                is_overtime = True
                logger.info("The time is up, but collecting goes on until %d answers are begun.", MIN_SAMPLES)
                answerer.stop_starting(MIN_SAMPLES)
            answerer.most_in_flight = seconds_in_flight * tokens / (now - started + 1e-3)
            unsaved_bytes = (before + finished - data.tokens) * allowance.token_bytes
            if waiting and (now - saved >= SHARD_SECONDS or unsaved_bytes >= _SHARD_BYTES):
                full, waiting, seconds, saved = waiting, [], now - saved, now
                data.add(full, seconds)
            if not announced and now - started >= _ESTIMATE_SECONDS:
                announced = True
                allowance.announce(tokens / (now - started), expected_tokens)
            if ticker.is_due():
                logger.info(
                    "Collected %s tokens in %s", f"{before + tokens:,}", duration(data.seconds + now - saved)
                )
    finally:  # This also saves the unfinished answers on Ctrl-C.
        if waiting := waiting + answerer.unfinished():
            data.add(waiting, monotonic() - saved)
