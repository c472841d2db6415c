"""Looks after a drafter for as long as it does not pay."""

import time

from eagle3_gguf.decoding.planning.calibration import Confidence
from eagle3_gguf.decoding.planning.candidates import Candidates
from eagle3_gguf.decoding.planning.costs import CostModel
from eagle3_gguf.decoding.sequence import TokenSequence
from eagle3_gguf.drafters.protocol import Drafter

_PROBE_POSITIONS = 20
_PROBE_SHARE = 0.004  # of the time spent resting
_LONGEST_WAIT = 400  # rounds, in case a probe was timed badly
_NAP = 8  # rounds. After that many without it, the planner weighs the drafter only once in that many.


class Backoff:
    def __init__(self, drafter: Drafter, costs: CostModel) -> None:
        self._drafter, self._costs = drafter, costs
        self._rounds = 0  # since the drafter last drafted or was probed
        self._next_probe = _PROBE_POSITIONS  # a count of those rounds
        self._has_drafted = False  # in the latest text

    @property
    def is_awake(self) -> bool:
        return self._rounds < _NAP or self._rounds % _NAP == 0

    def end(self) -> None:
        self._rounds, self._has_drafted = 0, True

    def meet_new_text(self) -> None:
        """A drafter that has lately been of use gets an early probe, should it start badly."""
        wait = max(self._next_probe - self._rounds, 0)
        self._next_probe = min(wait, _PROBE_POSITIONS) if self._has_drafted else wait
        self._rounds, self._has_drafted = 0, False

    def go_on(self, sequence: TokenSequence, confidence: Confidence) -> None:
        """For a round in which nothing was worth drafting."""
        self._rounds += 1
        if self._rounds >= self._next_probe:
            answered = len(sequence.tokens) - sequence.prompt_length
            if min(answered, self._drafter.lag(sequence.slot)) > _PROBE_POSITIONS:
                self._probe(sequence, confidence)

    def _probe(self, sequence: TokenSequence, confidence: Confidence) -> None:
        """See how the drafter would have done lately. The answers are known, so the target is spared."""
        started = time.perf_counter()
        rehearsed = self._drafter.rehearse(sequence.slot, _PROBE_POSITIONS)
        for index, (guesses, token) in enumerate(rehearsed):
            candidates = Candidates(token, None, confidence, max_depth=1)
            candidates.add_guesses([guesses])
            candidates.learn([token])
            if index >= len(rehearsed) // 2:  # the earlier ones had too little context to be held against it
                sequence.tally.count_guess(guesses[0][0] == token)
        passes = self._costs.in_units(time.perf_counter() - started) or 0.5
        self._rounds, self._next_probe = 0, min(int(passes / _PROBE_SHARE), _LONGEST_WAIT)
