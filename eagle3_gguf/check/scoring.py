"""This module measures how much of a drafter's chain would be accepted at each position of known answers.

Every variant of the drafter is scored at the same positions, so small differences show, and none of them
costs a pass of the target. Only a drafter that reads the target's KV cache needs each answer prefilled.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from eagle3_gguf.check.recording import RecordedAnswer
from eagle3_gguf.drafters.kind import DrafterSizes
from eagle3_gguf.drafters.protocol import Drafter, DraftModel, ReadsFirstToken
from eagle3_gguf.drafters.registry import kind_of
from eagle3_gguf.drafters.tree import ROOT
from eagle3_gguf.llama.batch import Batch
from eagle3_gguf.llama.devices import Placement
from eagle3_gguf.llama.target_context import TargetContext
from eagle3_gguf.loading.pair import open_drafter
from eagle3_gguf.loading.sizing import DRAFTER_BATCH

SCORED_DEPTH = 4
_SLOTS = 8  # the number of answers that are scored in one batch
_BLOCK_POSITIONS = 12  # Neighbouring positions are correlated, so only blocks of them count as independent.
_MIN_GAIN = 0.015
# Several settings are tried, so a gain needs a wide margin over chance. Only one other template is tried, and
# only when there is a reason to.
_STANDARD_ERRORS, _TEMPLATE_STANDARD_ERRORS = 3, 2


@dataclass(frozen=True)
class AcceptanceScore:
    """The number of draft tokens that would be accepted at each position of some answers."""

    accepted: list[NDArray[np.int64]]  # an array for each answer, with a count for each position

    @property
    def positions(self) -> int:
        return sum(map(len, self.accepted))

    @property
    def by_depth(self) -> list[float]:
        """The fraction of the positions at which each depth is accepted."""
        return [float((np.concatenate(self.accepted) > depth).mean()) for depth in range(SCORED_DEPTH)]

    @property
    def length(self) -> float:
        """The mean number of tokens that a pass yields, with chains of `SCORED_DEPTH`."""
        return 1 + sum(self.by_depth)

    def beats(self, other: "AcceptanceScore", *, same_answers: bool = True) -> bool:
        """Returns whether this score exceeds `other` by a margin that is both useful and significant."""
        pairs = list(zip(self.accepted, other.accepted, strict=False))
        if same_answers:
            gains = [
                (ours - theirs)[at : at + _BLOCK_POSITIONS].sum()
                for ours, theirs in pairs
                for at in range(0, len(ours), _BLOCK_POSITIONS)
            ]
        else:
            gains = [ours.mean() - theirs.mean() for ours, theirs in pairs if len(ours) and len(theirs)]
        if len(gains) < 4 or self.length < (1 + _MIN_GAIN) * other.length:
            return False
        margin = _STANDARD_ERRORS if same_answers else _TEMPLATE_STANDARD_ERRORS
        return bool(np.mean(gains) > margin * np.std(gains, ddof=1) / np.sqrt(len(gains)))


@dataclass(frozen=True)
class Scorer:
    """Loads drafters beside one target, and scores them on recorded answers."""

    target: TargetContext
    gpu_layers: int
    threads: int
    window: int
    placement: Placement | None = None
    fp8_cache: bool = False  # whether the drafter rounds its keys and values to FP8

    def score(
        self, path: Path, samples: list[RecordedAnswer], taps: Sequence[int] | None = None
    ) -> AcceptanceScore:
        """Scores the drafter at `path`. If `taps` are given, they replace the drafter's own."""
        target = self.target.model
        with ExitStack() as stack:
            model: DraftModel = target
            if path != target.path:
                model = open_drafter(
                    path, self.gpu_layers, stock_kernels=target.kernels is None, placement=self.placement
                )
                stack.callback(model.close)
            kind = kind_of(model)
            sizes = DrafterSizes(
                slots=1 if kind.reads_target_cache else _SLOTS,
                positions=_SLOTS * self.window,
                window=self.window,
                threads=self.threads,
                batch_size=DRAFTER_BATCH,
                width=1,
                depth=min(SCORED_DEPTH, kind.reach(model).depth),
                fp8_cache=self.fp8_cache,
            )
            self.target.truncate(0, 0)
            drafter = kind.make(model, self.target, sizes)
            taps = taps or kind.taps(model.header)
            if kind.reads_target_cache:
                return AcceptanceScore(
                    [_score_on_target_cache(drafter, self.target, each, taps) for each in samples]
                )
            accepted = []
            for first in range(0, len(samples), _SLOTS):
                accepted += _score_batch(drafter, samples[first : first + _SLOTS], taps)
        return AcceptanceScore(accepted)


def _score_batch(
    drafter: Drafter, samples: list[RecordedAnswer], taps: Sequence[int]
) -> list[NDArray[np.int64]]:
    features = [sample.features(taps) for sample in samples]
    accepted = [_zero_counts(each) for each in samples]
    for slot, sample in enumerate(samples):
        drafter.truncate(slot, 0)
        if isinstance(drafter, ReadsFirstToken):
            drafter.open(slot, sample.tokens[0])
        drafter.observe(
            slot, sample.tokens[1 : sample.prompt_length], features[slot][: sample.prompt_length - 1]
        )
        drafter.catch_up(slot)
    for step in range(max(map(len, accepted))):
        roots = {
            slot: each.prompt_length + step for slot, each in enumerate(samples) if step < len(accepted[slot])
        }
        for slot, root in roots.items():
            drafter.observe(slot, samples[slot].tokens[root : root + 1], features[slot][root - 1 : root])
        for slot, depth in _accepted_depths(drafter, samples, roots).items():
            accepted[slot][step] = depth
    return accepted


def _score_on_target_cache(
    drafter: Drafter, target: TargetContext, sample: RecordedAnswer, taps: Sequence[int]
) -> NDArray[np.int64]:
    """Scores a drafter that reads the target's KV cache. It goes backwards, so one prefill is enough."""
    tokens, features, accepted = sample.tokens, sample.features(taps), _zero_counts(sample)
    for start in range(0, len(tokens), target.batch_size):
        batch = Batch()
        batch.extend(tokens[start : start + target.batch_size], start, (0,), output=False)
        target.decode(batch)
    target.wait()
    for step in reversed(range(len(accepted))):
        target.truncate(0, root := sample.prompt_length + step)
        drafter.observe(0, tokens[root : root + 1], features[root - 1 : root])
        accepted[step] = _accepted_depths(drafter, [sample], {0: root})[0]
    target.truncate(0, 0)
    return accepted


def _zero_counts(sample: RecordedAnswer) -> NDArray[np.int64]:
    # The first token of an answer is never drafted, and the last few have no whole chain to compare with.
    return np.zeros(max(len(sample.tokens) - sample.prompt_length - SCORED_DEPTH, 0), np.int64)


def _accepted_depths(
    drafter: Drafter, samples: list[RecordedAnswer], roots: dict[int, int]
) -> dict[int, int]:
    """Returns how many drafts would be accepted in each slot, after its root's position in its sample."""
    accepted, guesses = dict.fromkeys(roots, 0), drafter.begin(roots)
    for depth in range(1, SCORED_DEPTH + 1):
        right = {
            slot: token
            for slot, ((token, _), *_) in guesses.items()
            if token == samples[slot].tokens[roots[slot] + depth]
        }
        accepted |= dict.fromkeys(right, depth)
        if not right or depth == SCORED_DEPTH:
            break
        steps = {slot: [(ROOT, token)] for slot, token in right.items()}
        guesses = {slot: only for slot, (only,) in drafter.deepen(steps).items()}
    return accepted
