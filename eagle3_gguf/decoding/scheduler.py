"""Decides which sequences share the next pass, and what stays in the cache for later ones."""

from dataclasses import dataclass

from eagle3_gguf.config.limits import AUTO_PARALLEL
from eagle3_gguf.decoding.loop import Decoder
from eagle3_gguf.decoding.sequence import TokenSequence, common_prefix_length

_HEADROOM = 256  # cells that a newcomer must be able to grow by, or it would soon be put off again
_WORTH_WAITING = 32  # tokens that another sequence is about to read anyway
_LEAST_SLOTS = 8


@dataclass(frozen=True)
class Capacity:
    parallel: int = 1  # sequences in one pass
    slots: int = 1  # texts in the cache, finished ones included
    contexts: int = 1  # the cache's size, in full contexts

    @classmethod
    def of(cls, parallel: int | None) -> "Capacity":
        if parallel is None:
            return cls()
        if parallel == AUTO_PARALLEL:
            return cls(4, _LEAST_SLOTS, 2)
        return cls(parallel, max(2 * parallel, _LEAST_SLOTS), parallel)


class Scheduler:
    """It keeps no queue. A sequence that `step` is not given just stays in the cache until room is needed,
    so one that is finished, cancelled or abandoned holds nothing up. `cells` leaves out those for drafts."""

    def __init__(self, decoder: Decoder, parallel: int, cells: int) -> None:
        self._decoder, self._parallel, self._cells = decoder, parallel, cells
        self._seated: dict[int, TokenSequence] = {}  # by slot, the longest unused first
        self._last: list[TokenSequence] = []
        self._in_doubt = False
        self._can_copy = decoder.target.context.can_share

    def step(self, waiting: list[TokenSequence]) -> list[TokenSequence]:
        """One round for as many as fit, from the first on. Returns them."""
        if self._in_doubt:  # the last round was interrupted, or failed
            self._seated.clear()
            for slot in range(self._decoder.target.slots):
                self._decoder.clear(slot)
        self._in_doubt = True
        self._last = chosen = self._choose(waiting)
        for sequence in chosen:
            if not self._is_seated(sequence):
                self._seat(sequence, chosen)
            self._seated[sequence.slot] = self._seated.pop(sequence.slot)
        self._make_room(chosen)
        self._decoder.step(chosen)
        for sequence in chosen:
            if sequence.error:
                self._decoder.clear(self._seated.pop(sequence.slot).slot)
        self._in_doubt = False
        return chosen

    def _is_seated(self, sequence: TokenSequence) -> bool:
        return self._seated.get(sequence.slot) is sequence

    def _choose(self, waiting: list[TokenSequence]) -> list[TokenSequence]:
        """When the cache runs short, the latest comers wait, and later read again what they lost."""
        chosen: list[TokenSequence] = []
        free = self._cells
        for sequence in waiting[: self._parallel]:
            free -= len(sequence.tokens)
            if free < (0 if sequence in self._last else min(sequence.room, _HEADROOM)):
                break
            may_wait = self._can_copy and not self._is_seated(sequence)
            if not (may_wait and any(_saves_reading(other, sequence) for other in chosen)):
                chosen.append(sequence)
        return chosen

    def _seat(self, sequence: TokenSequence, chosen: list[TokenSequence]) -> None:
        sources = [each for each in self._seated.values() if self._can_copy or each not in chosen]
        reusable = {each: self._decoder.reusable(each, sequence) for each in sources if sequence.cache_prompt}
        source = max(reusable, key=lambda each: (reusable[each], each not in chosen), default=None)
        if source and source not in chosen and self._replaces(source, reusable[source]):
            slot = source.slot
        else:
            empty = [slot for slot in range(self._decoder.target.slots) if slot not in self._seated]
            slot = (
                empty[0] if empty else next(slot for slot, each in self._seated.items() if each not in chosen)
            )
        sequence.slot = slot
        self._decoder.restart(
            sequence, source if self._can_copy or (source and source.slot == slot) else None
        )
        self._seated[slot] = sequence

    def _replaces(self, source: TokenSequence, kept: int) -> bool:
        """A follow-up or a retry replaces the text that it continues. Any other leaves it for its own."""
        whole = min(source.cached, source.prompt_length - 1)
        return kept > 0 and kept >= (whole if self._can_copy else min(whole, source.prompt_length // 2))

    def _make_room(self, chosen: list[TokenSequence]) -> None:
        """Idle texts lose their ends, since only a start can be reused. A shared cell counts twice."""
        idle = [each for each in self._seated.values() if each not in chosen]
        lacking = (
            sum([len(each.tokens) for each in chosen]) + sum([each.cached for each in idle]) - self._cells
        )
        for sequence in idle:
            if lacking > 0 and (held := sequence.cached):
                self._decoder.cut_back(sequence, max(held - lacking, 0))
                lacking -= held - sequence.cached


def _saves_reading(other: TokenSequence, sequence: TokenSequence) -> bool:
    """Whether `sequence` does better to copy from `other` a little later."""
    return (
        sequence.cache_prompt
        and common_prefix_length(other.tokens, sequence.tokens) > other.cached + _WORTH_WAITING
    )
