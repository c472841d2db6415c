"""This module holds the planner's decisions, as pure functions of costs and scores.

A node's score is the probability that its whole path is accepted, so a tree is expected to yield one token
plus the sum of its scores. The best tree of any size therefore consists of that many of the highest scores.
"""

from collections.abc import Sequence
from typing import NamedTuple

# This many further depths are considered. Where a pass over four tokens costs the same as one over two, a
# single further depth may not be worth its cost although two are.
_LOOKAHEAD = 3


class Costs(NamedTuple):
    """The times that a round is planned with, all in one unit."""

    verify: Sequence[float]  # the time of a pass, by its size. No pass with drafts is larger.
    draft: Sequence[float]  # the time to draft each further depth. No tree is drafted deeper.
    reshape: float = 0.0  # the extra time of a pass whose size differs from the previous one's
    last_size: int = 0  # the size of the previous pass


class Round(NamedTuple):
    """The state of a round before any draft token is chosen."""

    roots: int = 1  # the number of trees, each of which yields one token for certain
    fixed: int = 1  # the tokens that the pass must hold, including the roots
    depth: int = 0  # the depth drafted so far, whose cost is already spent


class Choice(NamedTuple):
    """A number of draft tokens to verify, and the throughput that is expected of it."""

    drafts: int
    rate: float  # expected tokens per unit of time


def choose_size(costs: Costs, scores: Sequence[float], round: Round) -> Choice:
    """Chooses how many of `scores`, which are in descending order, to verify for the highest throughput."""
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


def at_least_arithmetic(costs: Costs, row: float) -> Costs:
    """Returns the costs, raised so that no token is cheaper than its arithmetic, which costs `row`.

    That holds past the size whose arithmetic takes as long as a plain pass. Up to it, a pass mostly waits for
    the weights to be read.
    """
    verify = list(costs.verify)
    for size in range(2, len(verify)):
        if size * row > 1 + row / 2:
            verify[size] = max(verify[size], verify[size - 1] + row)
    return costs._replace(verify=verify)


def beside_prefill(costs: Costs, fixed: int, sharing: int, row: float) -> Costs:
    """Returns the costs of drafts in a pass that prefill fills anyway, with `fixed` tokens being decoded.

    Such a pass has no idle arithmetic, so each draft costs `row`, if that is known. An accepted one saves a
    token's share of a later pass of the `sharing` sequences.
    """
    verify = costs.verify
    if sharing >= len(verify):
        return Costs(verify[:1], costs.draft)
    row = row or verify[-1] / (len(verify) - 1)
    plain = fixed * verify[sharing] / sharing
    return Costs([plain + row * max(size - fixed, 0) for size in range(len(verify))], costs.draft)


def padding_for(costs: Costs, size: int) -> int:
    """Returns how many tokens to add so that a pass has the previous one's size and reuses its graph.

    The result is 0 unless a new graph would cost far more than the padding.
    """
    verify, _, reshape, last_size = costs
    is_cheap = size < last_size < len(verify) and 0 < reshape > 2 * (verify[last_size] - verify[size])
    return last_size - size if is_cheap else 0


def pays_to_deepen(
    costs: Costs, scores: Sequence[float], round: Round, rate: float, hoped: Sequence[float], onward: float
) -> bool:
    """Returns whether more drafting is expected to beat `rate`, the best throughput that `scores` give now.

    `hoped` holds the scores that the next depth is expected to add. Each later depth is expected to add
    `onward` times the scores of the depth before it.
    """
    for depth in range(round.depth, min(round.depth + _LOOKAHEAD, len(costs.draft))):
        next_is_cheap = depth + 1 < len(costs.draft) and 4 * costs.draft[depth + 1] < costs.draft[depth]
        # Such a depth would not be worth its cost even if verification were free.
        if sum(hoped) <= rate * costs.draft[depth] and not next_is_cheap:
            return False
        scores = sorted((*scores, *hoped), reverse=True)
        if choose_size(costs, scores, Round(round.roots, round.fixed, depth + 1)).rate > rate:
            return True
        hoped = [score * onward for score in hoped]
    return False
