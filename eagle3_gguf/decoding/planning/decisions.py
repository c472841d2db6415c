"""The planner's decisions, as pure functions of costs and scores.

A node's score is the chance that its whole path is accepted, so a tree is expected to give one token plus the
sum of its scores. The best tree of any size is therefore that many of the highest scores.
"""

from collections.abc import Sequence
from typing import NamedTuple

_LOOKAHEAD = 3  # depths. Where a pass over four tokens costs what two do, one more depth alone may not pay.


class Costs(NamedTuple):
    """Times, all in one unit."""

    verify: Sequence[float]  # of a pass over that many tokens. No pass with drafts is larger.
    draft: Sequence[float]  # of drafting each further depth. No tree is drafted deeper.
    reshape: float = 0.0  # on top, for a pass whose size is not the last one's
    last_size: int = 0


class Round(NamedTuple):
    """What a round has before any draft is chosen."""

    roots: int = 1  # each gives a token for certain
    fixed: int = 1  # tokens that the pass must hold, the roots among them
    depth: int = 0  # drafted so far, and paid for


class Choice(NamedTuple):
    drafts: int
    rate: float  # expected tokens for each unit of time


def choose_size(costs: Costs, scores: Sequence[float], round: Round) -> Choice:
    """How many of `scores`, which fall, to verify."""
    verify, draft, reshape, last_size = costs
    if round.fixed >= len(verify):
        return Choice(0, 0.0)
    spent, tokens = sum(draft[: round.depth]), float(round.roots)
    best_size, best_rate = 0, 0.0
    for size, score in zip(range(round.fixed, len(verify)), (0.0, *scores), strict=False):
        tokens += score
        rate = tokens / (spent + verify[size] + (0.0 if size == last_size else reshape))
        if rate > best_rate:
            best_size, best_rate = size, rate
    return Choice(best_size - round.fixed, best_rate)


def padding_for(costs: Costs, size: int) -> int:
    """The tokens that would bring a pass up to the last one's size, if a new graph costs far more."""
    verify, _, reshape, last_size = costs
    is_cheap = size < last_size < len(verify) and 0 < reshape > 2 * (verify[last_size] - verify[size])
    return last_size - size if is_cheap else 0


def pays_to_deepen(
    costs: Costs, scores: Sequence[float], round: Round, rate: float, hoped: Sequence[float], onward: float
) -> bool:
    """Whether more drafting should beat `rate`, the best that `scores` give now.

    `hoped` are the scores that the next depth is expected to add. Each depth after it keeps `onward` of them.
    """
    for depth in range(round.depth, min(round.depth + _LOOKAHEAD, len(costs.draft))):
        pays_for_the_next = depth + 1 < len(costs.draft) and 4 * costs.draft[depth + 1] < costs.draft[depth]
        if sum(hoped) <= rate * costs.draft[depth] and not pays_for_the_next:  # even if verifying were free
            return False
        scores = sorted((*scores, *hoped), reverse=True)
        if choose_size(costs, scores, Round(round.roots, round.fixed, depth + 1)).rate > rate:
            return True
        hoped = [score * onward for score in hoped]
    return False
