"""What verifying and drafting cost on this machine, at each length of context."""

from dataclasses import dataclass, field

from eagle3_gguf.planning.choice import Costs
from eagle3_gguf.planning.curve import MAX_PASS, RESHAPE, Curve

MAX_DEPTH = 8
_SHORT_CONTEXT = 512  # past this, each doubling of the context is a range with costs of its own
_UNSEEN_DRAFT = 0.05
_BATCH = 8  # timings that are learned together, which costs little more than one
_LONGEST_WITHOUT_PLAIN = 200  # passes


@dataclass
class RangeCosts:
    """In plain passes."""

    verify: Curve = field(default_factory=Curve)
    draft: list[float] = field(default_factory=list)  # for the depths that have been timed
    passes: int = 0
    plain_due: int = 0  # a count of passes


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

    def costs(self, context: int) -> Costs:
        if (index := (context // _SHORT_CONTEXT).bit_length()) != self._index:
            self.catch_up()
            if index not in self.ranges:
                nearest = self.ranges[min(self.ranges, key=lambda known: abs(known - index))]
                self.ranges[index] = RangeCosts(nearest.verify.for_another_context(), list(nearest.draft))
            self._index, self._range = index, self.ranges[index]
            self._range.verify.pause()
            self.catch_up()
        # Only a pass with no drafts can show that all the sizes in use have become too dear.
        prices = self._prices[:2] if self._range.passes >= self._range.plain_due else self._prices
        return Costs(prices, self._drafts, prices[RESHAPE], self._last_size)

    def catch_up(self) -> None:
        """Learn from the timings that are waiting."""
        for timing in self._timings:
            self._range.verify.learn(*timing)
        self._timings.clear()
        known = self._range.draft or [_UNSEEN_DRAFT]
        self._prices, self._drafts = (
            self._range.verify.prices(),
            known + known[-1:] * (MAX_DEPTH - len(known)),
        )

    def in_units(self, seconds: float) -> float | None:
        """None until a pass has been timed at this context length."""
        unit = self._range.verify.seconds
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
        if size <= MAX_PASS and seconds > 0:
            self._timings.append((size, seconds, reshaped))
        if costs.passes % _BATCH == 0:
            # A drafter priced out of use is never timed, so its price must fall until it is.
            costs.draft = [max(0.995 * cost, 1e-4) for cost in costs.draft]
        if costs.passes % _BATCH == 0 or costs.passes < 2 * _BATCH:
            self.catch_up()

    def time_draft(self, depth: int, seconds: float) -> None:
        """`depth` counts from 0."""
        known, cost = self._range.draft, self.in_units(seconds)
        if cost is None or depth > len(known):
            return
        if depth == len(known):
            known.append(cost)
        # As with the target, far too little time is believed, and far too much is not.
        known[depth] += (min(cost, 2 * known[depth]) - known[depth]) * (
            0.5 if 2 * cost < known[depth] else 0.1
        )
