"""The EAGLE-3 drafter: position p pairs the target's features at p with the token at p + 1."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from eagle3_gguf.decoding.tree import Tree
from eagle3_gguf.llama.batch import Batch, Rows
from eagle3_gguf.llama.context import Eagle3Context


@dataclass
class _Slot:
    cached: int = 0
    # Observed but not yet decoded. They ride in the pass that drafts the first token, which saves a pass.
    tokens: list[int] = field(default_factory=list)
    features: list[Rows] = field(default_factory=list)


def _best(logits: Rows) -> tuple[int, float]:
    token = int(logits.argmax())
    # Most of the row is -inf where the head is reduced, and the far tail adds nothing.
    weights = np.exp(logits[logits > logits[token] - 16] - logits[token])
    return token, 1 / max(float(weights.sum()), 1.0)


class Eagle3Drafter:
    """Its cache holds only positions built from the target's true features, one lane for each slot."""

    def __init__(self, context: Eagle3Context) -> None:
        self.context = context
        self._slots = [_Slot() for _ in range(context.lanes)]
        self._max_lag = context.batch_size // context.lanes

    def observe(self, slot: int, following: list[int], features: Rows) -> None:
        state = self._slots[slot]
        state.tokens += following
        state.features += list(features)
        if len(state.tokens) > self._max_lag:
            while len(state.tokens) > 1:
                self._catch_up({slot: min(len(state.tokens) - 1, self.context.batch_size)}, output=False)

    def _catch_up(self, counts: Mapping[int, int], *, output: bool) -> list[int]:
        """Decode each slot's oldest waiting positions, teacher-forced. Returns each slot's last row."""
        batch, features, last_rows = Batch(), [], []
        for slot, count in counts.items():
            state = self._slots[slot]
            batch.extend(state.tokens[:count], state.cached, [slot], output=output)
            features += state.features[:count]
            last_rows.append(len(batch) - 1)
            del state.tokens[:count], state.features[:count]
            state.cached += count
        self.context.decode(batch, self.context.encode(np.array(features)))
        return last_rows

    def propose(self, depths: Mapping[int, int]) -> dict[int, Tree]:
        if not all(self._slots[slot].tokens for slot in depths):
            raise ValueError("a drafter needs a newly observed position to draft from")
        trees = {slot: Tree(self._slots[slot].tokens[-1:]) for slot in depths}
        last_rows = self._catch_up({slot: len(self._slots[slot].tokens) for slot in depths}, output=True)
        rows = dict(zip(depths, last_rows, strict=True))
        while rows:
            for slot, row in rows.items():
                trees[slot].add(len(trees[slot]) - 1, *_best(self.context.logits(row)))
            rows = self._feed_back(
                trees, {slot: row for slot, row in rows.items() if len(trees[slot]) <= depths[slot]}
            )
        for slot in depths:
            self.context.truncate(slot, self._slots[slot].cached)
        return trees

    def _feed_back(self, trees: dict[int, Tree], rows: dict[int, int]) -> dict[int, int]:
        """Decode each chain's newest token with the drafter's own state. Returns each slot's new row."""
        batch = Batch()
        for slot in rows:
            position = self._slots[slot].cached - 1 + trees[slot].depths[-1]
            batch.add(trees[slot].tokens[-1], position, [slot], output=True)
        if rows:
            self.context.decode(batch, self.context.states(list(rows.values())))
        return {slot: row for row, slot in enumerate(rows)}

    def truncate(self, slot: int, length: int) -> None:
        state = self._slots[slot]
        state.cached = min(state.cached, length)
        del state.tokens[length - state.cached :], state.features[length - state.cached :]
        self.context.truncate(slot, state.cached)
