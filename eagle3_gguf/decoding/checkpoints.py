"""Keeps the saved states from which a recurrent target can resume a text, within a bound on memory."""

from collections.abc import Collection
from typing import Any, NamedTuple

from eagle3_gguf.decoding.sequence import TokenSequence
from eagle3_gguf.system.memory import available_memory

MAX_PER_SLOT = 8
MAX_BYTES = 1 << 30  # for all slots together
_MEMORY_FRACTION = 0.25  # Checkpoints take no more than this of the memory that is free after loading.
# The next turn's prompt may differ in this many tokens at the end of this one, such as an opened <think>.
_REWRITTEN = 8
# A checkpoint lies this many tokens before a boundary. Another text may merge the last token with what
# follows it, and the last token that two texts have in common is decoded again.
_MARGIN = 2
_MIN_SAVING = 32  # A checkpoint where two texts diverge must save this many tokens.


def turn_checkpoints(sequence: TokenSequence) -> list[int]:
    """Returns the positions of the checkpoints for a sequence's `turn_boundaries`, in order."""
    last = sequence.prompt_length - _REWRITTEN
    return [min(position - _MARGIN, last) for position in sequence.turn_boundaries]


def checkpoint_positions(sequence: TokenSequence, kept: int) -> list[int]:
    """Returns the positions past `kept` at which a prefill should take checkpoints, in order.

    They lie at user turns, at the end of the prompt, and where it diverges from another cached text. The last
    kind serves prompts whose turns are not known.
    """
    last, shared = sequence.prompt_length - _REWRITTEN, sequence.shared_length
    positions = {*turn_checkpoints(sequence), last}
    if shared < last and all(not -_MARGIN <= shared - each < _MIN_SAVING for each in (kept, *positions)):
        positions.add(shared - _MARGIN)
    return sorted(position for position in positions if position > kept)


class Snapshot(NamedTuple):
    """A recurrent state, and the number of positions that it covers."""

    length: int
    state: Any


class Checkpoints:
    """Holds each slot's snapshots. The last one of a slot always stays, even past the bound on bytes."""

    def __init__(self) -> None:
        self._max_bytes = min(MAX_BYTES, _MEMORY_FRACTION * available_memory())
        self._saved: dict[int, list[Snapshot]] = {}  # by slot, the least recently written first
        self._pinned: dict[int, Collection[int]] = {}

    @property
    def size(self) -> int:
        """The bytes that the snapshots take."""
        return sum(len(each.state) for snapshots in self._saved.values() for each in snapshots)

    def add(self, slot: int, snapshot: Snapshot, pinned: Collection[int] = ()) -> None:
        """Adds a slot's latest snapshot. Those at the `pinned` lengths are the slot's last to be dropped."""
        self.drop_after(slot, snapshot.length - 1)
        self._saved[slot], self._pinned[slot] = [*self._saved.pop(slot), snapshot], pinned
        if len(self._saved[slot]) > MAX_PER_SLOT:
            self._drop_one([slot])
        while self.size > self._max_bytes and self._drop_one(self._saved):
            pass

    def _drop_one(self, slots: Collection[int]) -> bool:
        """Drops the oldest snapshot that is not pinned, or else the oldest. Returns whether one could go."""
        spare = [(slot, each) for slot in slots for each in self._saved[slot][:-1]]
        if spare:
            slot, snapshot = min(spare, key=lambda pair: pair[1].length in self._pinned[pair[0]])
            self._saved[slot].remove(snapshot)
        return bool(spare)

    def latest(self, slot: int, length: int) -> Snapshot | None:
        """Returns the slot's last snapshot that covers at most `length` positions."""
        return next((each for each in reversed(self._saved.get(slot, ())) if each.length <= length), None)

    def drop_after(self, slot: int, length: int) -> None:
        self._saved[slot] = [each for each in self._saved.get(slot, ()) if each.length <= length]
