"""What verifying and drafting cost on this machine, at each length of context."""

from dataclasses import dataclass, field

from eagle3_gguf.config.limits import MAX_DEPTH
from eagle3_gguf.decoding.planning.cost_curve import MAX_PASS, RESHAPE, CostCurve
from eagle3_gguf.decoding.planning.decisions import Costs

_SHORT_CONTEXT = 512  # past this, each doubling of the context is a range with costs of its own
_UNSEEN_DRAFT = 0.05
_DRAFT_HALF_LIFE = 2000  # passes
_BATCH = 8  # timings that are learned together, which costs little more than one
_LONGEST_WITHOUT_PLAIN = 200  # passes


@dataclass
class RangeCosts:
    """In plain passes."""

    verify: CostCurve = field(default_factory=CostCurve)
    draft: list[float] = field(default_factory=list)  # for the depths that have been timed
    passes: int = 0
    # Counts of passes.
    plain_due: int = 0
    draft_timed: int = 0


class CostModel:
    """Timings belong to the context that `costs` was last asked about."""

    def __init__(self, ranges: dict[int, RangeCosts] | None = None) -> None:
        self.ranges = ranges or {0: RangeCosts()}  # by the number of doublings past the short context
        self._index = -1
        self._range = RangeCosts()
        self._timings: list[tuple[int, float, bool]] = []
        self._last_size = 0
        self._prices: list[float] = []
        self._drafts: list[float] = []

    def costs(self, context: int, *, may_insist: bool = True) -> Costs:
        """It may insist on a pass with no drafts, which alone can show that all sizes in use are too dear."""
        if (index := (context // _SHORT_CONTEXT).bit_length()) != self._index:
            self.catch_up()
            if index not in self.ranges:
                nearest = self.ranges[min(self.ranges, key=lambda known: abs(known - index))]
                self.ranges[index] = RangeCosts(nearest.verify.for_another_context(), list(nearest.draft))
            self._index, self._range = index, self.ranges[index]
            self._range.verify.pause()
            self.catch_up()
        insists = may_insist and self._range.passes >= self._range.plain_due
        prices = self._prices[:2] if insists else self._prices
        return Costs(prices, self._drafts, prices[RESHAPE], self._last_size)

    def catch_up(self) -> None:
        """Learn from the timings that are waiting."""
        for timing in self._timings:
            self._range.verify.learn(*timing)
        self._timings.clear()
        # A drafter priced out of use is never timed, so its price must fall until it is.
        hope = 0.5 ** ((self._range.passes - self._range.draft_timed) / _DRAFT_HALF_LIFE)
        timed = self._range.draft or [_UNSEEN_DRAFT]
        # The first depth has the most to do, so one far dearer than that was timed badly.
        known = [min(cost, 1.5 * timed[0]) * max(hope, 0.25) for cost in timed]
        self._drafts = known + known[-1:] * (MAX_DEPTH - len(known))
        self._prices = self._range.verify.prices()

    @property
    def plain_seconds(self) -> float | None:
        """Of a pass over one token, as things stand. None until a pass has been timed at this length."""
        return self._range.verify.seconds

    def in_units(self, seconds: float) -> float | None:
        unit = self.plain_seconds
        return seconds / unit if unit else None

    def skip_pass(self) -> None:
        """For a pass that says nothing about drafts, such as a prompt's."""
        self.catch_up()
        self._range.verify.pause()
        self._last_size = 0

    def time_pass(self, size: int, seconds: float) -> None:
        costs, reshaped, self._last_size = self._range, size != self._last_size, size
        if size == 1 or costs.passes >= costs.plain_due:
            costs.plain_due = costs.passes + min(16 + 2 * costs.passes, _LONGEST_WITHOUT_PLAIN)
        costs.passes += 1
        # One more plain pass in a row shows only the machine's speed, for which a sample will do.
        is_routine = size == 1 and not reshaped and costs.passes % _BATCH
        if size <= MAX_PASS and seconds > 0 and not is_routine:
            self._timings.append((size, seconds, reshaped))
        if len(self._timings) >= (_BATCH if costs.passes > 2 * _BATCH else 1):
            self.catch_up()

    def time_draft(self, depth: int, seconds: float) -> None:
        """`depth` counts from 0."""
        known, cost = self._range.draft, self.in_units(seconds)
        if cost is None or depth > len(known):
            return
        self._range.draft_timed = self._range.passes
        if depth == len(known):
            known.append(cost)
        # As with the target, far too little time is believed, and far too much is not.
        trust = 0.5 if 2 * cost < known[depth] else 0.1
        known[depth] += trust * (min(cost, 2 * known[depth]) - known[depth])
