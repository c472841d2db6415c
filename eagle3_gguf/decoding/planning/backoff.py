"""This module backs off from a drafter that is not worth its cost, and probes it now and then."""

import time

from eagle3_gguf.decoding.planning.calibration import Confidence
from eagle3_gguf.decoding.planning.candidates import Candidates
from eagle3_gguf.decoding.planning.costs import CostModel
from eagle3_gguf.decoding.sequence import TokenSequence
from eagle3_gguf.drafters.protocol import Drafter

_PROBE_POSITIONS = 20
_PROBE_TIME_FRACTION = 0.004  # Probes may take this fraction of the time spent in back-off.
_MAX_PROBE_INTERVAL = 400  # in rounds, in case a probe was timed badly
# After this many rounds without a draft, the planner considers the drafter only once in this many.
_RECONSIDER_INTERVAL = 8


class Backoff:
    """Counts the rounds in which the drafter goes unused, and schedules probes of it.

    An unused drafter produces no outcomes, so without probes its expected acceptance could never recover.
    """

    def __init__(self, drafter: Drafter, costs: CostModel) -> None:
        self._drafter, self._costs = drafter, costs
        self._idle_rounds = 0  # rounds since the drafter last drafted or was probed
        self._next_probe = _PROBE_POSITIONS  # the number of idle rounds at which a probe is due
        self._has_drafted = False  # whether it has drafted for the latest sequence

    @property
    def allows_drafting(self) -> bool:
        """Whether the planner should consider the drafter in this round."""
        is_due = self._idle_rounds < _RECONSIDER_INTERVAL or self._idle_rounds % _RECONSIDER_INTERVAL == 0
        return is_due or self._costs.draft_needs_retiming

    def note_drafted(self) -> None:
        """Ends the back-off, because the drafter has just been used."""
        self._idle_rounds, self._has_drafted = 0, True

    def note_new_sequence(self) -> None:
        """Restarts the count. A recently used drafter gets an early probe, in case it starts badly."""
        wait = max(self._next_probe - self._idle_rounds, 0)
        self._next_probe = min(wait, _PROBE_POSITIONS) if self._has_drafted else wait
        self._idle_rounds, self._has_drafted = 0, False

    def note_idle_round(self, sequence: TokenSequence, confidence: Confidence) -> None:
        """Counts a round in which nothing was worth drafting, and probes the drafter if that is due."""
        self._idle_rounds += 1
        if self._idle_rounds >= self._next_probe:
            generated = len(sequence.tokens) - sequence.prompt_length
            if min(generated, self._drafter.lag(sequence.slot)) > _PROBE_POSITIONS:
                self._probe(sequence, confidence)

    def _probe(self, sequence: TokenSequence, confidence: Confidence) -> None:
        """Scores the drafter on the latest tokens. They are already known, so the target does not run."""
        started = time.perf_counter()
        replayed = self._drafter.rehearse(sequence.slot, _PROBE_POSITIONS)
        for index, (guesses, token) in enumerate(replayed):
            candidates = Candidates(token, None, confidence, max_depth=1)
            candidates.add_guesses([guesses])
            candidates.learn([token])
            # The earlier guesses had too little context to count in the statistics.
            if index >= len(replayed) // 2:
                sequence.tally.count_guess(guesses[0][0] == token)
        passes = self._costs.in_units(time.perf_counter() - started) or 0.5
        self._idle_rounds, self._next_probe = 0, min(int(passes / _PROBE_TIME_FRACTION), _MAX_PROBE_INTERVAL)
