"""How far a drafter's chain would be accepted from each position of known answers.

Every variant meets the same positions, so small differences show, and none costs a pass of the target.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from eagle3_gguf.check.recording import RecordedAnswer
from eagle3_gguf.drafters.protocol import Drafter, ReadsFirstToken
from eagle3_gguf.drafters.registry import kind_of
from eagle3_gguf.drafters.tree import ROOT
from eagle3_gguf.llama.devices import Placement
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.llama.target_context import TargetContext
from eagle3_gguf.loading.decoder import make_drafter

DEPTH = 4
_SLOTS = 8  # answers that are scored side by side
_BLOCK = 12  # positions. Neighbours succeed together, so only blocks count as independent.
_LEAST_GAIN = 0.015
# Several settings are tried, so chance needs a wide berth. Only one template is, and for a reason.
_STANDARD_ERRORS, _STANDARD_ERRORS_FOR_A_TEMPLATE = 3, 2


@dataclass(frozen=True)
class Score:
    accepted: list[NDArray[np.int64]]  # for each answer, from each of its positions

    @property
    def positions(self) -> int:
        return sum(map(len, self.accepted))

    @property
    def by_depth(self) -> list[float]:
        return [float((np.concatenate(self.accepted) > depth).mean()) for depth in range(DEPTH)]

    @property
    def length(self) -> float:
        """Tokens for each pass, with chains of `DEPTH`."""
        return 1 + sum(self.by_depth)

    def beats(self, other: "Score", *, same_answers: bool = True) -> bool:
        pairs = list(zip(self.accepted, other.accepted, strict=False))
        if same_answers:
            gains = [
                (ours - theirs)[at : at + _BLOCK].sum()
                for ours, theirs in pairs
                for at in range(0, len(ours), _BLOCK)
            ]
        else:
            gains = [ours.mean() - theirs.mean() for ours, theirs in pairs if len(ours) and len(theirs)]
        if len(gains) < 4 or self.length < (1 + _LEAST_GAIN) * other.length:
            return False
        margin = _STANDARD_ERRORS if same_answers else _STANDARD_ERRORS_FOR_A_TEMPLATE
        return bool(np.mean(gains) > margin * np.std(gains, ddof=1) / np.sqrt(len(gains)))


@dataclass(frozen=True)
class Scorer:
    target: TargetContext
    gpu_layers: int
    threads: int
    window: int
    placement: Placement | None = None

    def score(self, path: Path, samples: list[RecordedAnswer], taps: Sequence[int] | None = None) -> Score:
        """`taps` stand in for the drafter's own."""
        target = self.target.model
        is_shared = path == target.path
        with (
            nullcontext(target)
            if is_shared
            else LlamaModel(
                path, self.gpu_layers, stock_kernels=target.kernels is None, placement=self.placement
            )
        ) as model:
            kind = kind_of(model)
            drafter = make_drafter(
                model,
                self.target,
                slots=_SLOTS,
                positions=self.window,
                drafts=min(DEPTH, kind.reach(model).depth),
                window=self.window,
                threads=self.threads,
            )
            taps = taps or kind.taps(model.header)
            accepted = []
            for first in range(0, len(samples), _SLOTS):
                accepted += _score_together(drafter, samples[first : first + _SLOTS], taps)
        return Score(accepted)


def _score_together(
    drafter: Drafter, samples: list[RecordedAnswer], taps: Sequence[int]
) -> list[NDArray[np.int64]]:
    features = [sample.features(taps) for sample in samples]
    # The first token of an answer is never drafted, and the last few have no whole chain to compare with.
    accepted = [np.zeros(max(len(each.tokens) - each.prompt_length - DEPTH, 0), np.int64) for each in samples]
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
        guesses = drafter.begin(roots)
        for depth in range(1, DEPTH + 1):
            right = {
                slot: token
                for slot, ((token, _), *_) in guesses.items()
                if token == samples[slot].tokens[roots[slot] + depth]
            }
            for slot in right:
                accepted[slot][step] = depth
            if not right or depth == DEPTH:
                break
            guesses = {
                slot: only
                for slot, (only,) in drafter.deepen(
                    {slot: [(ROOT, token)] for slot, token in right.items()}
                ).items()
            }
    return accepted
