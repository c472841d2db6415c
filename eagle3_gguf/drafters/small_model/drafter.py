"""The `Drafter` for an ordinary small model, which reads the text and nothing of the target's states."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from eagle3_gguf.drafters.protocol import NO_GUESS, Guesses, Step, draft_chains
from eagle3_gguf.drafters.small_model.alignment import Alignment, TextEnd, Transcript
from eagle3_gguf.drafters.small_model.branches import Branches, decode_towards
from eagle3_gguf.drafters.small_model.context import SmallModelContext
from eagle3_gguf.drafters.tree import Tree
from eagle3_gguf.llama.batch import Rows

if TYPE_CHECKING:
    from eagle3_gguf.llama.footprint import Footprint

_MAX_PASSES = 4  # for one depth, since one of the target's tokens may take several of the small model's


@dataclass
class _Slot:
    """One sequence's text, and the tree that is being drafted for it."""

    branches: Branches
    text: list[int] = field(default_factory=list)  # in the target's tokens
    read: int = 0  # This many of them are in the transcript.
    transcript: Transcript | None = None
    frontier: list[TextEnd] = field(default_factory=list)  # the deepest nodes of the tree


class SmallModelDrafter:
    """Drafts trees of the target's tokens with a model whose tokens `alignment` translates."""

    def __init__(self, context: SmallModelContext, alignment: Alignment, *, width: int, window: int) -> None:
        self.context, self.width = context, width
        self._alignment, self._window = alignment, window
        self._slots = [
            _Slot(Branches(context, range(lane, lane + width), window))
            for lane in range(0, context.lanes, width)
        ]

    @property
    def footprint(self) -> Footprint:
        return self.context.footprint

    def open(self, slot: int, token: int) -> None:
        state = self._slots[slot]
        state.text, state.read = [token], 0

    def observe(self, slot: int, following: list[int], features: Rows) -> None:
        self._slots[slot].text += following

    def lag(self, slot: int) -> int:
        state = self._slots[slot]
        return min(len(state.text) - state.read, self._window)

    def declines(self, slot: int) -> bool:
        return self._alignment.is_foreign(self._slots[slot].text)

    def _read(self, state: _Slot, text: list[int]) -> TextEnd:
        """Makes the small model follow `text`, which is the slot's text or its start. Nothing is decoded."""
        state.transcript = state.transcript or self._alignment.new_transcript()
        unchanged = state.transcript.update(text, min(state.read, len(text)))
        state.branches.set_text(state.transcript.tokens, unchanged)
        state.read = len(text)
        return TextEnd(state.branches.end, text[-1])

    def catch_up(self, slot: int) -> None:
        state = self._slots[slot]
        if state.text:
            self._read(state, state.text)
            state.branches.prefill()

    def begin(self, slots: Collection[int]) -> dict[int, Guesses]:
        for slot in slots:
            state = self._slots[slot]
            state.frontier = [self._read(state, state.text)]
            state.branches.prefill_if_far_behind()
        return {slot: only for slot, (only,) in self._guess(slots).items()}

    def deepen(self, steps: Mapping[int, Sequence[Step]]) -> dict[int, list[Guesses]]:
        for slot, its_steps in steps.items():
            state = self._slots[slot]
            state.frontier = [
                self._alignment.after(state.branches, state.frontier[parent], token)
                for parent, token in its_steps
            ]
        return self._guess(steps)

    def _guess(self, slots: Collection[int]) -> dict[int, list[Guesses]]:
        """Returns the guesses after each node of the frontiers, and runs the passes that they need.

        A pass runs for a node that has no guess yet, or to improve those of a frontier's first node, which is
        its best. What the other nodes want joins such a pass.
        """
        predict, states = self._alignment.predict, [self._slots[slot] for slot in slots]
        predictions = [[predict(state.branches, place) for place in state.frontier] for state in states]
        for _ in range(_MAX_PASSES):
            wanted, is_due = {}, False
            for state, its_predictions in zip(states, predictions, strict=True):
                lists = [list(filter(state.branches.reaches, each.wanted)) for each in its_predictions]
                if nodes := [each[0] for each in lists if each] + [n for each in lists for n in each[1:]]:
                    wanted[state.branches] = nodes
                is_due |= any(
                    lists[index] and not (index and each.guesses)
                    for index, each in enumerate(its_predictions)
                )
            if not is_due:
                break
            decode_towards(self.context, wanted, keep_logits=self._alignment.needs_logits)
            for state, its_predictions in zip(states, predictions, strict=True):
                for index, place in enumerate(state.frontier):
                    if its_predictions[index].wanted:
                        its_predictions[index] = predict(state.branches, place)
        return {
            slot: [each.guesses or NO_GUESS for each in its_predictions]
            for slot, its_predictions in zip(slots, predictions, strict=True)
        }

    def propose(self, depths: Mapping[int, int]) -> dict[int, Tree]:
        return draft_chains(self, {slot: self._slots[slot].text[-1] for slot in depths}, depths)

    def rehearse(self, slot: int, count: int) -> list[tuple[Guesses, int]]:
        state = self._slots[slot]
        branches, following = state.branches, state.text[-count:]
        places = [self._read(state, state.text[:-count])]
        branches.prefill()
        for token in following[:-1]:
            if not branches.reaches((place := self._alignment.after(branches, places[-1], token)).node):
                break
            places.append(place)
        decode_towards(self.context, {branches: [places[-1].node]}, keep_logits=self._alignment.needs_logits)
        guesses = [self._alignment.predict(branches, place).guesses for place in places]
        return [(each, token) for each, token in zip(guesses, following, strict=False) if each]

    def copy(self, source: int, slot: int) -> None:
        original, state = self._slots[source], self._slots[slot]
        state.text, state.read = list(original.text), original.read
        state.transcript = original.transcript and original.transcript.copy()
        state.branches.copy(original.branches)

    def truncate(self, slot: int, length: int) -> None:
        state = self._slots[slot]
        del state.text[length and length + 1 :]  # `length` does not count the token from `open`.
        state.read = min(state.read, len(state.text))
        if not length:
            state.branches.clear()
