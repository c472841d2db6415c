"""This module is the second stage: it fits a network to the shards within a budget, and can be resumed."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic

import torch

from eagle3_convert.errors import Eagle3Error
from eagle3_gguf.process.torch_state import seed_torch
from eagle3_gguf.training.corpus import Corpus, TrainingBatch
from eagle3_gguf.training.muon import Muon
from eagle3_gguf.training.network import Network
from eagle3_gguf.training.objective import Objective
from eagle3_gguf.training.progress import Ticker, duration
from eagle3_gguf.training.recipe import Recipe
from eagle3_gguf.training.tables import Tables

SAVE_SECONDS = 60.0
_MAX_BATCH, _MIN_BATCH = 2048, 256  # in answer tokens
_WANTED_STEPS = 400
_LEARNING_RATE = 0.02
_WEIGHT_DECAY = 0.05
_WARM_UP_STEPS = 8
_DECAY_FRACTION = 0.7  # The learning rate decays over this last fraction of the run.
_PROMPT_FRACTION = 0.3  # the fraction of the prompts' tokens that are trained on
_CHECKS = 6  # the number of times that the held-out accuracy is measured

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class AccuracyCheck:
    """One measurement of the held-out accuracy."""

    minutes: float
    answer_tokens: int  # seen so far, repeats included
    accuracy: list[float]  # by depth


@dataclass
class FitProgress:
    """Records how far a fit has come, over all the runs that resumed it."""

    steps: int = 0
    samples: int = 0
    answer_tokens: int = 0
    seconds: float = 0.0
    checks: list[AccuracyCheck] = field(default_factory=list)


@dataclass
class TrainingState:
    """Holds everything that is needed to resume a fit."""

    network: Network
    tables: Tables
    momenta: dict[str, torch.Tensor] = field(default_factory=dict)
    progress: FitProgress = field(default_factory=FitProgress)


def choose_device(name: str) -> torch.device:
    """Returns the torch device of that name, or the best one for "auto"."""
    # "auto" takes the first. MPS is last because it compiles a graph for each shape, and every text has its
    # own.
    present = {"cuda": torch.cuda.is_available(), "cpu": True, "mps": torch.backends.mps.is_available()}
    usable = [kind for kind, is_present in present.items() if is_present]
    usable += [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if name != "auto" and name not in usable:
        raise Eagle3Error(
            f"torch has no device {name!r} here. Give --device one of: auto, {', '.join(usable)}."
        )
    return torch.device(usable[0] if name == "auto" else name)


class Trainer:
    """The training loop, which updates `fit` in place. `adapting` says that it began from `--init`."""

    def __init__(
        self, fit: TrainingState, corpus: Corpus, token_weights: torch.Tensor, recipe: Recipe,
        device: torch.device, *, adapting: bool,
    ) -> None:  # fmt: skip
        self._fit, self._corpus, self._recipe, self._device = fit, corpus, recipe, device
        network = fit.network.to(device)
        self._objective = Objective(network, fit.tables.to(device), token_weights, corpus.opening)
        self._optimiser = Muon(dict(network.named_parameters()), fit.momenta)
        self._rate = recipe.adapting_rate if adapting else _LEARNING_RATE
        self._wanted_tokens = recipe.epochs * corpus.answer_tokens
        self._batch = int(min(max(self._wanted_tokens / _WANTED_STEPS, _MIN_BATCH), _MAX_BATCH))

    @property
    def _fraction_done(self) -> float:
        """The fraction done of the epochs or of the time, whichever is larger. It sets the learning rate."""
        progress, seconds = self._fit.progress, 60 * self._recipe.fit_minutes
        return max(progress.answer_tokens / self._wanted_tokens, progress.seconds / seconds)

    def run(self, save: Callable[[], None]) -> None:
        """Trains until the budget is spent, and calls `save` about once a minute."""
        progress, lines, saves = self._fit.progress, Ticker(), Ticker(SAVE_SECONDS)
        origin = monotonic() - progress.seconds
        batches = self._corpus.batches(self._batch, self._recipe.seed, progress.samples)
        while (done := self._fraction_done) < 1:
            samples = next(batches)
            # Seeding each step makes a resumed run draw the same random numbers.
            seed_torch(self._recipe.seed << 24 | progress.steps)
            loss = self._step(TrainingBatch.of(samples, self._device), done)
            progress.steps += 1
            progress.samples += len(samples)
            progress.answer_tokens += sum(len(each.record) - each.prompt_length for each in samples)
            progress.seconds = monotonic() - origin
            if len(progress.checks) + 1 <= min(self._fraction_done * _CHECKS, _CHECKS - 1):
                self._check_accuracy()
            elif lines.is_due():
                left = progress.seconds * max(1 / self._fraction_done - 1, 0)
                logger.info("Fit %.0f%%: loss %.2f, about %s left", 100 * done, loss, duration(left))
            if saves.is_due():
                save()
        self._check_accuracy()

    def _step(self, rows: TrainingBatch, done: float) -> float:
        loss = self._objective.loss(rows, _PROMPT_FRACTION)
        if not math.isfinite(value := loss.item()):
            raise Eagle3Error("The fit has diverged: its loss is not finite. Try another --seed or --device.")
        torch.autograd.backward(loss)
        schedule = min(
            (self._fit.progress.steps + 1) / _WARM_UP_STEPS, 1, (1 - done) / _DECAY_FRACTION + 0.01
        )
        self._optimiser.step(self._rate * schedule, _WEIGHT_DECAY)
        return value

    def _check_accuracy(self) -> None:
        progress = self._fit.progress
        batches = (TrainingBatch.of(samples, self._device) for samples in self._corpus.held_out(_MAX_BATCH))
        accuracy = self._objective.accuracy(batches)
        progress.checks.append(AccuracyCheck(progress.seconds / 60, progress.answer_tokens, accuracy))
        logger.info(
            "After %s and %.1f epochs, the held-out accuracy by depth is %s",
            duration(progress.seconds),
            progress.answer_tokens / self._corpus.answer_tokens,
            ", ".join(f"{value:.1%}" for value in accuracy),
        )
