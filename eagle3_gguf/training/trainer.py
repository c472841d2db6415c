"""The second stage: fits a network to the shards, within a budget, and can be taken up again."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic

import torch

from eagle3_convert.errors import Eagle3Error
from eagle3_gguf.training.corpus import Corpus, TrainingBatch
from eagle3_gguf.training.muon import Muon
from eagle3_gguf.training.network import Network
from eagle3_gguf.training.objective import Objective
from eagle3_gguf.training.progress import Ticker, duration
from eagle3_gguf.training.recipe import Recipe
from eagle3_gguf.training.tables import Tables

SAVE_SECONDS = 60.0
_LARGEST_BATCH, _SMALLEST_BATCH = 2048, 256  # answer tokens
_WANTED_STEPS = 400
_RATE = 0.02
_WEIGHT_DECAY = 0.05
_WARM_UP_STEPS = 8
_COOLING_SHARE = 0.7  # of the run, at its end
_PROMPT_SHARE = 0.3
_CHECKS = 6  # of the held-out accuracy

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Check:
    minutes: float
    answer_tokens: int  # seen so far, repeats included
    accuracy: list[float]  # by depth


@dataclass
class Progress:
    steps: int = 0
    samples: int = 0
    answer_tokens: int = 0
    seconds: float = 0.0
    checks: list[Check] = field(default_factory=list)


@dataclass
class TrainingState:
    """All that a fit needs to go on."""

    network: Network
    tables: Tables
    momenta: dict[str, torch.Tensor] = field(default_factory=dict)
    progress: Progress = field(default_factory=Progress)


def choose_device(name: str) -> torch.device:
    # "auto" takes the first. MPS compiles a graph for each new shape, and every text has its own.
    present = {"cuda": torch.cuda.is_available(), "cpu": True, "mps": torch.backends.mps.is_available()}
    usable = [kind for kind, is_present in present.items() if is_present]
    usable += [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if name != "auto" and name not in usable:
        raise Eagle3Error(
            f"torch has no device {name!r} here. Give --device one of: auto, {', '.join(usable)}."
        )
    return torch.device(usable[0] if name == "auto" else name)


class Trainer:
    def __init__(
        self, fit: TrainingState, corpus: Corpus, token_weights: torch.Tensor, recipe: Recipe,
        device: torch.device, *, adapting: bool,
    ) -> None:  # fmt: skip
        self._fit, self._corpus, self._recipe, self._device = fit, corpus, recipe, device
        network = fit.network.to(device)
        self._objective = Objective(network, fit.tables.to(device), token_weights, corpus.opening)
        self._optimiser = Muon(dict(network.named_parameters()), fit.momenta)
        self._rate = recipe.adapting_rate if adapting else _RATE
        self._wanted_tokens = recipe.epochs * corpus.answer_tokens
        self._batch = int(min(max(self._wanted_tokens / _WANTED_STEPS, _SMALLEST_BATCH), _LARGEST_BATCH))

    @property
    def _share_done(self) -> float:
        """Of the epochs or of the time, whichever ends first. The rate of learning follows it down."""
        progress, seconds = self._fit.progress, 60 * self._recipe.fit_minutes
        return max(progress.answer_tokens / self._wanted_tokens, progress.seconds / seconds)

    def run(self, save: Callable[[], None]) -> None:
        progress, lines, saves = self._fit.progress, Ticker(), Ticker(SAVE_SECONDS)
        origin = monotonic() - progress.seconds
        batches = self._corpus.batches(self._batch, self._recipe.seed, progress.samples)
        while (done := self._share_done) < 1:
            samples = next(batches)
            torch.manual_seed(self._recipe.seed << 24 | progress.steps)  # so a resumed run draws the same
            loss = self._step(TrainingBatch.of(samples, self._device), done)
            progress.steps += 1
            progress.samples += len(samples)
            progress.answer_tokens += sum(len(each.record) - each.prompt_length for each in samples)
            progress.seconds = monotonic() - origin
            if len(progress.checks) + 1 <= min(self._share_done * _CHECKS, _CHECKS - 1):
                self._check()
            elif lines.is_due():
                left = progress.seconds * max(1 / self._share_done - 1, 0)
                logger.info("Fit %.0f%%: loss %.2f, about %s left", 100 * done, loss, duration(left))
            if saves.is_due():
                save()
        self._check()

    def _step(self, rows: TrainingBatch, done: float) -> float:
        loss = self._objective.loss(rows, _PROMPT_SHARE)
        if not math.isfinite(value := loss.item()):
            raise Eagle3Error("The fit has diverged: its loss is not finite. Try another --seed or --device.")
        torch.autograd.backward(loss)
        pace = min((self._fit.progress.steps + 1) / _WARM_UP_STEPS, 1, (1 - done) / _COOLING_SHARE + 0.01)
        self._optimiser.step(self._rate * pace, _WEIGHT_DECAY)
        return value

    def _check(self) -> None:
        progress = self._fit.progress
        batches = (
            TrainingBatch.of(samples, self._device) for samples in self._corpus.held_out(_LARGEST_BATCH)
        )
        accuracy = self._objective.accuracy(batches)
        progress.checks.append(Check(progress.seconds / 60, progress.answer_tokens, accuracy))
        logger.info(
            "After %s and %.1f epochs, the held-out accuracy by depth is %s",
            duration(progress.seconds),
            progress.answer_tokens / self._corpus.answer_tokens,
            ", ".join(f"{share:.1%}" for share in accuracy),
        )
