"""Grows each sequence's tree for as long as that pays, and verifies the part of it that pays best."""

import math
import time
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from eagle3_gguf.config.limits import MAX_INT32
from eagle3_gguf.decoding.planning.backoff import Backoff
from eagle3_gguf.decoding.planning.calibration import Confidence
from eagle3_gguf.decoding.planning.candidates import Candidates
from eagle3_gguf.decoding.planning.cost_curve import MAX_PASS
from eagle3_gguf.decoding.planning.costs import CostModel
from eagle3_gguf.decoding.planning.decisions import Costs, Round, choose_size, padding_for, pays_to_deepen
from eagle3_gguf.decoding.planning.plan import Plan, max_drafts, plan_prefill
from eagle3_gguf.decoding.sequence import TokenSequence
from eagle3_gguf.drafters.lookup import Lookup
from eagle3_gguf.drafters.protocol import Drafter, DraftLimits

_PAYBACK_ROUNDS = 32  # over which catching up must earn its cost
_LONGEST_CHARGED_LAG = 128  # or a drafter that waits would only ever get dearer
_USUAL_LAG = 4  # a draft that reads more first is no guide to the cost of the next
_ROW_OF_A_BLOCK = 0.02  # of its pass: the cost of picking one more depth's guesses

_Ranked = tuple[float, int, int]  # minus a score, a slot, and a node


@dataclass
class _Follower:
    """What the planner knows of one sequence."""

    lookup: Lookup | None
    confidence: Confidence
    candidates: Candidates | None = None  # of the last round
    length: int = 0  # of the sequence then


class TreePlanner:
    """`leaves` bounds each tree. With a `run`, no tree branches across a multiple of that many positions."""

    def __init__(
        self, drafter: Drafter | None, costs: CostModel, *, lookup: bool, leaves: int, batch_size: int,
        run: int | None = None, shared_piece: int = MAX_INT32, max_depth: int = MAX_PASS - 1,
        reach: DraftLimits | None = None,
    ) -> None:  # fmt: skip
        self._drafter, self._costs = drafter, costs
        self._lookup, self._leaves, self._batch_size, self._run = lookup, leaves, batch_size, run
        self._shared_piece, self._max_depth = shared_piece, max_depth
        self._reach = reach or DraftLimits()
        self._followers: WeakKeyDictionary[TokenSequence, _Follower] = WeakKeyDictionary()
        self._latest = {greedy: Confidence.untrained() for greedy in (False, True)}
        self._rest = Backoff(drafter, costs) if drafter else None
        self._drafter_tried = False
        self._plain_seconds = 0.0  # the last known, since a new length of context starts with none
        self._lag_seconds = 0.0  # to catch up by one position
        self._size: int | None = None  # of the planned pass, unless it has a prompt in it

    def _follow(self, sequence: TokenSequence) -> _Follower:
        """Brought up to date."""
        if (follower := self._followers.get(sequence)) is None:
            confidence = self._latest[sequence.greedy] = self._latest[sequence.greedy].for_new_text()
            follower = self._followers[sequence] = _Follower(Lookup() if self._lookup else None, confidence)
            if self._rest:
                self._rest.meet_new_text()
        new = sequence.tokens[follower.length :]
        if follower.candidates and new:
            follower.candidates.learn(new)
        if follower.lookup:
            follower.lookup.extend(new)
        follower.candidates, follower.length = None, len(sequence.tokens)
        return follower

    def _costs_at(self, context: int, *, may_insist: bool = True) -> Costs:
        costs = self._costs.costs(context, may_insist=may_insist)
        if not self._reach.in_one_pass:
            return costs
        first, second, *_ = costs.draft
        row = (
            second if 2 * second < first else _ROW_OF_A_BLOCK * first
        )  # until timed, it is priced as the first
        return costs._replace(draft=[first, *[row] * (self._reach.depth - 1)])

    def prepare(self, sequence: TokenSequence, sharing: int) -> None:
        outlook = self._follow(sequence).confidence.outlook
        costs = self._costs_at(sequence.cached, may_insist=False)._replace(reshape=0.0)
        should_pay = sharing < MAX_PASS and pays_to_deepen(
            costs, [], Round(sharing, sharing), sharing / costs.verify[sharing], [outlook] * sharing, outlook
        )
        if self._drafter and (should_pay or not self._drafter_tried):
            started, lag = time.perf_counter(), self._drafter.lag(sequence.slot)
            self._drafter.catch_up(sequence.slot)
            self._time_catching_up(lag, time.perf_counter() - started)

    def _time_catching_up(self, lag: int, seconds: float) -> None:
        if lag > _PAYBACK_ROUNDS:
            self._lag_seconds = min(seconds / lag, 1.5 * self._lag_seconds or math.inf)

    def plan(self, sequences: list[TokenSequence]) -> list[Plan]:
        running = [sequence for sequence in sequences if sequence.running]
        plans = self._plan_trees(running, len(sequences)) if running else []
        size = sum([plan.size for plan in plans])
        if len(running) == len(sequences):
            self._size = size
            return plans
        self._size = None
        return plans + plan_prefill(sequences, self._batch_size - size, self._shared_piece)

    def timed(self, seconds: float) -> None:
        if self._size is None:
            self._costs.skip_pass()
        else:
            self._costs.time_pass(self._size, seconds)

    @property
    def plain_seconds(self) -> float:
        self._plain_seconds = self._costs.plain_seconds or self._plain_seconds
        return self._plain_seconds

    def _plan_trees(self, running: list[TokenSequence], sharing: int) -> list[Plan]:
        trees, context, fixed, drafts = {}, 0, 0, 0
        for sequence in running:
            follower = self._follow(sequence)
            depth = max_drafts(sequence, self._max_depth, sharing)
            candidates = Candidates(sequence.tokens[-1], follower.lookup, follower.confidence, depth)
            trees[sequence.slot] = follower.candidates = candidates
            context, fixed = max(context, sequence.cached), fixed + sequence.unread + 1
            drafts += len(candidates.tree.tokens) - 1
        costs, drafter = (
            self._costs_at(context),
            self._drafter if self._rest and self._rest.is_awake else None,
        )
        chosen, depth = (
            self._grow(drafter, costs, Round(len(running), fixed), trees) if drafter or drafts else ([], 0)
        )

        plans = []
        for sequence in running:
            candidates = trees[sequence.slot]
            tree = candidates.tree
            if len(tree.tokens) > 1:
                tree = tree.part([node for _, slot, node in chosen if slot == sequence.slot])
                if self._run and (len(sequence.tokens) - 1) % self._run + len(tree) > self._run:
                    tree = tree.part(range(1, tree.spine))
            plans.append(Plan(sequence, sequence.unread, tree, candidates.first_guess))
            if self._rest and depth:
                self._rest.end()
            elif self._rest and not chosen and len(costs.verify) > fixed + 1:
                self._rest.go_on(sequence, candidates.confidence)
        if chosen and not self._run and sharing == len(plans):
            self._pad(plans, padding_for(costs, sum(plan.size for plan in plans)))
        return plans

    def _pad(self, plans: list[Plan], count: int) -> None:
        """With a chain after a leaf, which takes no further lane."""
        for plan in plans:
            tree = plan.tree
            if tree and 0 < count <= max_drafts(plan.sequence, self._max_depth, len(plans)) - tree.depths[-1]:
                for _ in range(count):
                    tree.add(len(tree) - 1, tree.tokens[-1], 0.0)
                return

    def _grow(
        self, drafter: Drafter | None, costs: Costs, round: Round, trees: dict[int, Candidates]
    ) -> tuple[list[_Ranked], int]:
        """The nodes to verify, and how deep the drafter went."""
        # One draft is verified whatever it promises, so that every engine times its drafter anew.
        on_trial = not self._drafter_tried and round.fixed + 1 < len(costs.verify)
        lag = max(map(drafter.lag, trees)) if drafter else 0
        if lag > _USUAL_LAG:
            first, *later = costs.draft
            catching_up = self._costs.in_units(min(lag, _LONGEST_CHARGED_LAG) * self._lag_seconds) or 0.0
            costs = costs._replace(draft=[first + catching_up / _PAYBACK_ROUNDS, *later])
        growing = trees
        while True:
            ranked = [
                (-each.tree.scores[node], slot, node)
                for slot, each in trees.items()
                for node in each.tree.best_first(self._leaves)
            ]
            ranked.sort()
            scores = [-score for score, _, _ in ranked]
            count, rate = choose_size(costs, scores, round)
            if drafter is None:
                break
            hoped, least, outlook = [], scores[count - 1] if count else 1.0, 0.0
            growing, last = {}, growing
            for slot, each in last.items():
                if prospects := each.prospects(drafter.width, least):
                    growing[slot], outlook = each, max(outlook, each.confidence.outlook)
                    hoped += prospects
            must = on_trial and not round.depth
            if not growing or not (must or pays_to_deepen(costs, scores, round, rate, hoped, outlook)):
                break
            self._draft(drafter, growing, round.depth, lag)
            round = Round(round.roots, round.fixed, round.depth + 1)
        return ranked[: max(count, on_trial and round.depth > 0)], round.depth

    def _draft(self, drafter: Drafter, growing: dict[int, Candidates], depth: int, lag: int) -> None:
        started, self._drafter_tried = time.perf_counter(), True
        if depth:
            guesses = drafter.deepen({slot: each.steps() for slot, each in growing.items()})
        else:
            guesses = {slot: [first] for slot, first in drafter.begin(growing).items()}
        for slot, each in growing.items():
            each.add_guesses(guesses[slot])
        seconds = time.perf_counter() - started
        # A block's pass dwarfs its catching up, and it is often longer than the usual lag.
        if depth or lag <= (MAX_PASS if self._reach.in_one_pass else _USUAL_LAG):
            self._costs.time_draft(depth, seconds)
        else:
            self._time_catching_up(lag, seconds)
