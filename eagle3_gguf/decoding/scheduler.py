"""Decides which sequences take part in the next pass, and what stays in the KV cache for later prompts."""

from dataclasses import dataclass

from eagle3_gguf.config.limits import AUTO_PARALLEL
from eagle3_gguf.decoding.checkpoints import turn_checkpoints
from eagle3_gguf.decoding.loop import Decoder
from eagle3_gguf.decoding.sequence import TokenSequence, common_prefix_length

_HEADROOM = 256  # A new sequence must be able to grow by this many cells, or it would soon be preempted.
_WORTH_WAITING = 32  # A sequence waits for another's prefill if that saves it this many tokens.
_MIN_SLOTS = 8


@dataclass(frozen=True)
class Capacity:
    """Says how many sequences an engine runs and keeps."""

    parallel: int = 1  # sequences in one pass
    slots: int = 1  # texts in the KV cache, finished ones included
    contexts: int = 1  # the KV cache's size, in full contexts

    @classmethod
    def of(cls, parallel: int | None) -> "Capacity":
        """Returns the capacity that a value of -np asks for."""
        if parallel is None:
            return cls()
        if parallel == AUTO_PARALLEL:
            return cls(4, _MIN_SLOTS, 2)
        return cls(parallel, max(2 * parallel, _MIN_SLOTS), parallel)


class Scheduler:
    """Assigns slots and cells to sequences. `cells` does not count those that are set aside for drafts.

    It keeps no queue. A sequence that `step` is not given stays in the KV cache until room is needed, so one
    that is finished, cancelled or abandoned holds nothing up.
    """

    def __init__(self, decoder: Decoder, parallel: int, cells: int) -> None:
        self._decoder, self._parallel, self._cells = decoder, parallel, cells
        self._assigned: dict[int, TokenSequence] = {}  # by slot, the least recently used first
        self._last: list[TokenSequence] = []
        self._dirty = False
        self._can_copy = decoder.target.context.can_share

    def step(self, waiting: list[TokenSequence]) -> list[TokenSequence]:
        """Runs one round for as many of the first sequences as fit, and returns them."""
        if self._dirty:  # The last round failed or was interrupted, so no slot can be trusted.
            self._assigned.clear()
            for slot in range(self._decoder.target.slots):
                self._decoder.clear(slot)
        self._dirty = True
        self._last = chosen = self._choose(waiting)
        for sequence in chosen:
            if not self._has_slot(sequence):
                self._assign_slot(sequence, chosen)
            self._assigned[sequence.slot] = self._assigned.pop(sequence.slot)
        self._make_room(chosen)
        self._decoder.step(chosen)
        for sequence in chosen:
            if sequence.error:
                self._decoder.clear(self._assigned.pop(sequence.slot).slot)
        self._dirty = False
        return chosen

    def _has_slot(self, sequence: TokenSequence) -> bool:
        return self._assigned.get(sequence.slot) is sequence

    def _choose(self, waiting: list[TokenSequence]) -> list[TokenSequence]:
        """Picks the round's sequences. When cells run short, the latest arrivals are preempted."""
        chosen: list[TokenSequence] = []
        free = self._cells
        for sequence in waiting[: self._parallel]:
            free -= len(sequence.tokens)
            if free < (0 if sequence in self._last else min(sequence.room, _HEADROOM)):
                break
            may_wait = self._can_copy and not self._has_slot(sequence)
            if not (may_wait and any(_saves_prefill(other, sequence) for other in chosen)):
                chosen.append(sequence)
        return chosen

    def _assign_slot(self, sequence: TokenSequence, chosen: list[TokenSequence]) -> None:
        """Gives a sequence a slot, and the longest prefix that the prompt cache has for it."""
        sources = [each for each in self._assigned.values() if self._can_copy or each not in chosen]
        reusable = {each: self._decoder.reusable(each, sequence) for each in sources if sequence.cache_prompt}
        source = max(reusable, key=lambda each: (reusable[each], each not in chosen), default=None)
        if source and source not in chosen and self._replaces(source, reusable[source]):
            slot = source.slot
        else:
            empty = [slot for slot in range(self._decoder.target.slots) if slot not in self._assigned]
            slot = (
                empty[0]
                if empty
                else next(slot for slot, each in self._assigned.items() if each not in chosen)
            )
        sequence.slot = slot
        if sequence.is_recurrent:
            shared = [common_prefix_length(each.tokens, sequence.tokens) for each in self._assigned.values()]
            sequence.shared_length = max(shared, default=0)
        self._decoder.restart(
            sequence, source if self._can_copy or (source and source.slot == slot) else None
        )
        self._assigned[slot] = sequence

    def _replaces(self, source: TokenSequence, kept: int) -> bool:
        """Returns whether a prompt is a follow-up or a retry of `source`, and so takes over its slot."""
        whole = min(source.cached, source.prompt_length - 1)
        if not self._can_copy:
            # A template may rewrite all that follows the last user turn, however long that has grown.
            whole = min(whole, source.prompt_length // 2, *turn_checkpoints(source)[-1:])
        return kept > 0 and kept >= whole

    def _make_room(self, chosen: list[TokenSequence]) -> None:
        """Trims the least recently used texts until the round fits. A shared cell counts once per text."""
        idle = [each for each in self._assigned.values() if each not in chosen]
        lacking = (
            sum([len(each.tokens) for each in chosen]) + sum([each.cached for each in idle]) - self._cells
        )
        for sequence in idle:
            if lacking > 0 and (held := sequence.cached):
                self._decoder.cut_back(sequence, max(held - lacking, 0))
                lacking -= held - sequence.cached


def _saves_prefill(other: TokenSequence, sequence: TokenSequence) -> bool:
    """Returns whether `sequence` does better to wait, and then copy the prefix of `other`."""
    return (
        sequence.cache_prompt
        and common_prefix_length(other.tokens, sequence.tokens) > other.cached + _WORTH_WAITING
    )
