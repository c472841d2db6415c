"""This module tracks what verifying and drafting cost on this machine, at each context length."""

from collections import Counter, deque
from dataclasses import dataclass, field
from statistics import median_low

from eagle3_gguf.config.limits import MAX_DEPTH
from eagle3_gguf.decoding.planning.cost_curve import MAX_PASS, RESHAPE, ROUGH_COSTS, CostCurve
from eagle3_gguf.decoding.planning.decisions import Costs

_SHORT_CONTEXT = 512  # Past this length, each doubling of the context is a range with its own costs.
_UNTIMED_DRAFT_COST = 0.05
_DRAFT_HALF_LIFE = 2000  # in passes; the estimate for an unused drafter halves in this many
_DRAFT_TIMINGS = 15  # A depth's cost is the median of this many of its latest timings.
# An unused drafter is timed again after the first of these numbers of passes, and then ever more seldom.
_MIN_RETIMING_INTERVAL, _MAX_RETIMING_INTERVAL = 4, 256
_RETIMING_PASSES = 2  # The first draft may have to catch up, and then only the second is timed.
_TIMINGS_PER_UPDATE = 8  # Learning several timings together costs little more than learning one.
_MAX_BASELINE_INTERVAL = 200  # in passes
# A size that seems expensive may only have been timed badly, so now and then the small ones are offered at
# their rough costs. The interval doubles while such trials confirm the estimates.
_TRIAL_SIZES = range(2, 9)
_MIN_TRIAL_INTERVAL, _FIRST_TRIAL, _MAX_TRIAL_INTERVAL = 2, 24, 256
_SURPRISE = 0.75  # A trial that takes less than this fraction of its estimate shows that the estimate is bad.
# Kernels take tokens in groups, so the cost rises in steps, which the curve would smooth over. So until a
# size has been timed this often, it is offered at little more than the size before it.
ENOUGH_TIMINGS, _UNTIMED_STEP = 2, 1.05
_PREFILL_TIMINGS = 5
_DRAFT_OVER_PREFILL = 1.2  # A draft token costs this many prefill tokens, because it also needs logits.


@dataclass
class RangeCosts:
    """The costs for one range of context lengths, in units of a pass over one token."""

    verify: CostCurve = field(default_factory=CostCurve)
    draft: list[float] = field(default_factory=list)  # the cost of each depth that has been timed
    passes: int = 0
    plain_due: int = 0  # the value of `passes` at which the next baseline pass is due
    draft_timed: int = 0  # the value of `passes` when a draft was last timed
    draft_timings: dict[int, deque[float]] = field(default_factory=dict)  # the latest, by depth
    retiming_due: int = _MIN_RETIMING_INTERVAL  # the value of `passes` at which to time the drafter again
    retiming_interval: int = _MIN_RETIMING_INTERVAL
    trial_due: int = _FIRST_TRIAL  # the value of `passes` from which the small sizes are offered cheaply
    trial_interval: int = _FIRST_TRIAL
    timings: Counter[int] = field(default_factory=Counter)  # the number of passes of each size

    def schedule_retiming(self, interval: int) -> None:
        self.retiming_interval = min(max(interval, _MIN_RETIMING_INTERVAL), _MAX_RETIMING_INTERVAL)
        self.retiming_due = self.passes + self.retiming_interval


class CostModel:
    """The costs for every range of context lengths, updated from the timings of real passes.

    A timing is credited to the range that `costs` was last asked about.
    """

    def __init__(self, ranges: dict[int, RangeCosts] | None = None) -> None:
        self.ranges = ranges or {0: RangeCosts()}  # keyed by the doublings past `_SHORT_CONTEXT`
        self._index = -1
        self._range = RangeCosts()
        self._timings: list[tuple[int, float, bool]] = []
        self._last_size = 0
        self._estimates: list[float] = []  # the optimistic estimate of each size's cost
        self._drafts: list[float] = []
        self._prefill_seconds: deque[float] = deque(maxlen=_PREFILL_TIMINGS)  # for each token

    def costs(self, context: int, *, may_insist: bool = True) -> Costs:
        """Returns the costs to plan with at a context of that length.

        A baseline pass is one with no drafts. Nothing else can show that all the sizes in use are too
        expensive, so if one is due and `may_insist` is true, the costs allow no other.
        """
        if (index := (context // _SHORT_CONTEXT).bit_length()) != self._index:
            self.catch_up()
            if index not in self.ranges:
                nearest = self.ranges[min(self.ranges, key=lambda known: abs(known - index))]
                self.ranges[index] = RangeCosts(nearest.verify.for_another_context(), list(nearest.draft))
            self._index, self._range = index, self.ranges[index]
            self._range.verify.pause()
            self.catch_up()
        needs_baseline = may_insist and self._range.passes >= self._range.plain_due
        verify = self._estimates[:2] if needs_baseline else self._estimates
        if self._range.passes >= self._range.trial_due:
            verify = [
                ROUGH_COSTS[size] if self._is_on_trial(size) else each for size, each in enumerate(verify)
            ]
        drafts = self._drafts
        if self.draft_needs_retiming:
            drafts = [min(drafts[0], _UNTIMED_DRAFT_COST), *drafts[1:]]
        return Costs(verify, drafts, verify[RESHAPE], self._last_size)

    def _is_on_trial(self, size: int) -> bool:
        is_due = self._range.passes >= self._range.trial_due
        return is_due and size in _TRIAL_SIZES and ROUGH_COSTS[size] < _SURPRISE * self._estimates[size]

    def _end_trial(self, size: int, seconds: float) -> None:
        costs, cost = self._range, self.in_units(seconds)
        was_surprising = cost is not None and cost < _SURPRISE * self._estimates[size]
        interval = _MIN_TRIAL_INTERVAL if was_surprising else 2 * costs.trial_interval
        costs.trial_interval = min(interval, _MAX_TRIAL_INTERVAL)
        costs.trial_due = costs.passes + costs.trial_interval
        if was_surprising:  # The other sizes may have been timed in the same bad moment.
            costs.timings.clear()

    @property
    def draft_needs_retiming(self) -> bool:
        """Whether the drafter has gone unused for so long that a bad timing may be the reason.

        Its first depth is then offered cheaply, so that it is timed again unless its guesses are poor.
        """
        return self._range.passes >= self._range.retiming_due

    def catch_up(self) -> None:
        """Learns from the pending timings, and recomputes the estimates that `costs` returns."""
        for timing in self._timings:
            self._range.verify.learn(*timing)
        self._timings.clear()
        # A drafter that seems too expensive is never timed, so its estimate must fall until it is used.
        discount = 0.5 ** ((self._range.passes - self._range.draft_timed) / _DRAFT_HALF_LIFE)
        timed = self._range.draft or [_UNTIMED_DRAFT_COST]
        # The first depth does the most work, so a depth that seems to cost far more was timed badly.
        known = [min(cost, 1.5 * timed[0]) * max(discount, 0.25) for cost in timed]
        self._drafts = known + known[-1:] * (MAX_DEPTH - len(known))
        self._estimates, timings = self._range.verify.prices(), self._range.timings
        for size in range(2, MAX_PASS + 1):
            if timings[size] < ENOUGH_TIMINGS <= timings[size - 1]:
                self._estimates[size] = min(self._estimates[size], _UNTIMED_STEP * self._estimates[size - 1])

    @property
    def plain_seconds(self) -> float | None:
        """The current time of a pass over one token, or None until a pass has been timed at this length."""
        return self._range.verify.seconds

    def in_units(self, seconds: float) -> float | None:
        """Converts seconds to passes over one token. Returns None while that unit is unknown."""
        unit = self.plain_seconds
        return seconds / unit if unit else None

    def skip_pass(self) -> None:
        """Notes a pass whose time says nothing about verification, such as one with prefill."""
        self.catch_up()
        self._range.verify.pause()
        self._last_size = 0

    def time_prefill(self, size: int, seconds: float) -> None:
        """Records the time of a target pass over `size` tokens, some of which were prefill."""
        self.skip_pass()
        if size >= MAX_PASS:
            self._prefill_seconds.append(seconds / size)

    @property
    def row_cost(self) -> float:
        """The cost of one draft token's arithmetic, as the latest prefills show it, or 0 if it is unknown."""
        seconds = median_low(self._prefill_seconds or [0.0])
        return self.in_units(_DRAFT_OVER_PREFILL * seconds) or 0.0

    def time_pass(self, size: int, seconds: float) -> None:
        """Records the time of a target pass over `size` tokens."""
        costs, reshaped, self._last_size = self._range, size != self._last_size, size
        if self._is_on_trial(size):
            self._end_trial(size, seconds)
        if size == 1 or costs.passes >= costs.plain_due:
            costs.plain_due = costs.passes + min(16 + 2 * costs.passes, _MAX_BASELINE_INTERVAL)
        costs.passes += 1
        costs.timings[size] += 1
        if costs.passes >= costs.retiming_due + _RETIMING_PASSES:
            costs.schedule_retiming(2 * costs.retiming_interval)
        # Consecutive plain passes show only the machine's speed, so a sample of them is enough.
        is_routine = size == 1 and not reshaped and costs.passes % _TIMINGS_PER_UPDATE
        if size <= MAX_PASS and seconds > 0 and not is_routine:
            self._timings.append((size, seconds, reshaped))
        is_urgent = costs.passes <= 2 * _TIMINGS_PER_UPDATE or costs.timings[size] <= ENOUGH_TIMINGS
        if len(self._timings) >= (1 if is_urgent else _TIMINGS_PER_UPDATE):
            self.catch_up()

    def time_draft(self, depth: int, seconds: float) -> None:
        """Records the time of drafting one depth. `depth` counts from 0."""
        costs, cost = self._range, self.in_units(seconds)
        if cost is None or depth > len(costs.draft):
            return
        costs.draft_timed = costs.passes
        if depth not in costs.draft_timings or self.draft_needs_retiming:
            # An old estimate counts as a single timing, and of two the lower wins.
            costs.draft_timings[depth] = deque(costs.draft[depth : depth + 1], _DRAFT_TIMINGS)
        costs.draft_timings[depth].append(cost)
        costs.draft[depth : depth + 1] = [median_low(costs.draft_timings[depth])]
        if self.draft_needs_retiming:
            self.catch_up()
        elif depth == 0:
            costs.schedule_retiming(costs.retiming_interval // 2)
