"""This module holds the planner that sizes each round's trees from measured costs and acceptance."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from eagle3_gguf.config.limits import MAX_INT32
from eagle3_gguf.decoding.planning.backoff import Backoff
from eagle3_gguf.decoding.planning.calibration import Confidence
from eagle3_gguf.decoding.planning.candidates import Candidates
from eagle3_gguf.decoding.planning.cost_curve import MAX_PASS
from eagle3_gguf.decoding.planning.costs import CostModel
from eagle3_gguf.decoding.planning.decisions import (
    Costs,
    Round,
    at_least_arithmetic,
    beside_prefill,
    choose_size,
    padding_for,
    pays_to_deepen,
)
from eagle3_gguf.decoding.planning.plan import Plan, max_drafts, plan_prefill
from eagle3_gguf.decoding.sequence import TokenSequence
from eagle3_gguf.drafters.grammar import GrammarScout, HasScout
from eagle3_gguf.drafters.lookups import Lookups, SlotTexts
from eagle3_gguf.drafters.protocol import DeclinesText, Drafter, DraftLimits

_PAYBACK_ROUNDS = 32  # The cost of the drafter's catching up is spread over this many rounds.
_MAX_CHARGED_LAG = 128  # Without this cap, an idle drafter would only ever get more expensive.
_TYPICAL_LAG = 4  # A draft that must first catch up on more positions is no guide to the next one's cost.
# The cost of picking one more depth's guesses from a block, as a fraction of the block's pass.
_BLOCK_ROW_COST = 0.02

_Ranked = tuple[float, int, int]  # a negated score, a slot and a node


@dataclass
class _SequenceState:
    """The planner's state for one sequence."""

    lookup: Lookups | None
    confidence: Confidence
    scout: GrammarScout | None = None
    candidates: Candidates | None = None  # the last round's candidates
    length: int = 0  # the sequence's length in that round


class TreePlanner:
    """A `Planner` that grows trees while that raises the expected throughput, and keeps their best nodes.

    `leaves` bounds the leaves of each tree. `run` is the size of our attention kernel's chunks, if given.
    A tree that would cross the end of one is cut to a chain, which keeps the logits batch-invariant.
    `shared_piece` bounds the prefill in a pass, as in `plan_prefill`. `reach` holds the drafter's own limits.
    """

    def __init__(
        self, drafter: Drafter | None, costs: CostModel, *, lookup: bool, leaves: int, batch_size: int,
        run: int | None = None, shared_piece: int = MAX_INT32, max_depth: int = MAX_PASS - 1,
        reach: DraftLimits | None = None,
    ) -> None:  # fmt: skip
        self._drafter, self._costs = drafter, costs
        self._texts = SlotTexts() if lookup else None
        self._leaves, self._batch_size, self._chunk_size = leaves, batch_size, run
        self._max_prefill_chunk, self._max_depth = shared_piece, max_depth
        self._draft_limits = reach or DraftLimits()
        self._states: WeakKeyDictionary[TokenSequence, _SequenceState] = WeakKeyDictionary()
        self._latest_confidence = {greedy: Confidence.untrained() for greedy in (False, True)}
        self._backoff = Backoff(drafter, costs) if drafter else None
        self._declines: Callable[[int], bool] = (
            drafter.declines if isinstance(drafter, DeclinesText) else lambda _: False
        )
        self._drafter_tried = False
        self._plain_seconds = 0.0  # the last known value, since a new range of contexts starts with none
        self._lag_seconds = 0.0  # the drafter's time to catch up by one position
        self._rows = 0  # the size of the planned pass, if it includes prefill
        self._size: int | None = None  # the size of the planned pass, or None if it includes prefill

    def _updated_state(self, sequence: TokenSequence) -> _SequenceState:
        """Returns the sequence's state, after learning from the tokens it gained since the last round."""
        if (state := self._states.get(sequence)) is None:
            confidence = self._latest_confidence[sequence.greedy].for_new_text()
            self._latest_confidence[sequence.greedy] = confidence
            state = self._states[sequence] = _SequenceState(None, confidence)
            if self._texts:
                state.lookup = self._texts.open(
                    sequence.slot, sequence.hints, cache_prompt=sequence.cache_prompt
                )
                if isinstance(sequence.constraint, HasScout):
                    state.scout = sequence.constraint.scout()
            if self._backoff:
                self._backoff.note_new_sequence()
        new = sequence.tokens[state.length :]
        if state.candidates and new:
            state.candidates.learn(new)
        if state.lookup:
            state.lookup.extend(new)
        if state.scout:
            state.scout.commit(sequence.tokens[max(state.length, sequence.prompt_length) :])
        state.candidates, state.length = None, len(sequence.tokens)
        return state

    def _costs_at(self, context: int, sharing: int, *, allow_baseline: bool = True) -> Costs:
        """Returns the costs at a context length. A block drafter pays nearly all of its cost at depth 1."""
        costs = self._costs.costs(context, may_insist=allow_baseline)
        if sharing > 1:  # Drafts gain little in a batch, so exploring on optimistic estimates would not pay.
            costs = at_least_arithmetic(costs, self._costs.row_cost)
        if not self._draft_limits.in_one_pass:
            return costs
        first, second, *_ = costs.draft
        # Until the second depth has been timed, the cost model gives it the cost of the first.
        row = second if 2 * second < first else _BLOCK_ROW_COST * first
        return costs._replace(draft=[first, *[row] * (self._draft_limits.depth - 1)])

    def prepare(self, sequence: TokenSequence, sharing: int) -> None:
        acceptance = self._updated_state(sequence).confidence.outlook
        costs = self._costs_at(sequence.cached, sharing, allow_baseline=False)._replace(reshape=0.0)
        is_worth_drafting = sharing < MAX_PASS and pays_to_deepen(
            costs,
            [],
            Round(sharing, sharing),
            sharing / costs.verify[sharing],
            [acceptance] * sharing,
            acceptance,
        )
        if (
            self._drafter
            and (is_worth_drafting or not self._drafter_tried)
            and not self._declines(sequence.slot)
        ):
            started, lag = time.perf_counter(), self._drafter.lag(sequence.slot)
            self._drafter.catch_up(sequence.slot)
            self._time_catching_up(lag, time.perf_counter() - started)

    def _time_catching_up(self, lag: int, seconds: float) -> None:
        if lag > _PAYBACK_ROUNDS:
            self._lag_seconds = min(seconds / lag, 1.5 * self._lag_seconds or math.inf)

    def plan(self, sequences: list[TokenSequence]) -> list[Plan]:
        running = [sequence for sequence in sequences if sequence.is_decoding]
        plans = self._plan_trees(running, len(sequences)) if running else []
        size = sum([plan.size for plan in plans])
        if len(running) == len(sequences):
            self._size = size
            return plans
        plans += plan_prefill(sequences, self._batch_size - size, self._max_prefill_chunk)
        self._size, self._rows = None, sum([plan.size for plan in plans])
        return plans

    def timed(self, seconds: float) -> None:
        if self._size is None:
            self._costs.time_prefill(self._rows, seconds)
        else:
            self._costs.time_pass(self._size, seconds)

    @property
    def plain_seconds(self) -> float:
        self._plain_seconds = self._costs.plain_seconds or self._plain_seconds
        return self._plain_seconds

    def _plan_trees(self, running: list[TokenSequence], sequence_count: int) -> list[Plan]:
        """Builds each running sequence's candidates, grows them together, and keeps the chosen nodes."""
        trees, context, fixed, drafts = {}, 0, 0, 0
        for sequence in running:
            state = self._updated_state(sequence)
            depth = max_drafts(sequence, self._max_depth, sequence_count)
            candidates = Candidates(sequence.tokens[-1], state.lookup, state.confidence, depth, state.scout)
            trees[sequence.slot] = state.candidates = candidates
            context, fixed = max(context, sequence.cached), fixed + sequence.uncomputed + 1
            drafts += len(candidates.tree.tokens) - 1
        costs = self._costs_at(context, sequence_count, allow_baseline=len(running) == sequence_count)
        if len(running) < sequence_count:
            costs = beside_prefill(costs, fixed, sequence_count, self._costs.row_cost)
        draftable = {slot: each for slot, each in trees.items() if not self._declines(slot)}
        drafter = self._drafter if draftable and self._backoff and self._backoff.allows_drafting else None
        chosen, depth = (
            self._grow(drafter, costs, Round(len(running), fixed), trees, draftable)
            if drafter or drafts
            else ([], 0)
        )

        plans = []
        for sequence in running:
            candidates = trees[sequence.slot]
            tree = candidates.tree
            if len(tree.tokens) > 1:
                tree = tree.part([node for _, slot, node in chosen if slot == sequence.slot])
                if (
                    self._chunk_size
                    and (len(sequence.tokens) - 1) % self._chunk_size + len(tree) > self._chunk_size
                ):
                    tree = tree.part(range(1, tree.spine))
            plans.append(Plan(sequence, sequence.uncomputed, tree, candidates.first_guess))
            if self._backoff and depth:
                self._backoff.note_drafted()
            elif (
                self._backoff and sequence.slot in draftable and not chosen and len(costs.verify) > fixed + 1
            ):
                self._backoff.note_idle_round(sequence, candidates.confidence)
        if chosen and not self._chunk_size and sequence_count == len(plans):
            self._pad(plans, padding_for(costs, sum(plan.size for plan in plans)))
        return plans

    def _pad(self, plans: list[Plan], count: int) -> None:
        """Adds `count` filler tokens to one tree, as a chain below a leaf, which needs no further lane."""
        for plan in plans:
            tree = plan.tree
            if tree and 0 < count <= max_drafts(plan.sequence, self._max_depth, len(plans)) - tree.depths[-1]:
                for _ in range(count):
                    tree.add(len(tree) - 1, tree.tokens[-1], 0.0)
                return

    def _grow(
        self,
        drafter: Drafter | None,
        costs: Costs,
        round: Round,
        trees: dict[int, Candidates],
        growing: dict[int, Candidates],
    ) -> tuple[list[_Ranked], int]:
        """Drafts a depth at a time for the `growing` trees, while that pays.

        Returns the nodes of all the trees to verify, and the depth drafted.
        """
        # The first draft is always verified, so that every engine times its drafter afresh.
        is_first_draft = not self._drafter_tried and round.fixed + 1 < len(costs.verify)
        lags = list(map(drafter.lag, growing)) if drafter else []
        if (lag := max(lags, default=0)) > _TYPICAL_LAG:
            first, *later = costs.draft
            charged = sum(min(each, _MAX_CHARGED_LAG) for each in lags)
            catching_up = self._costs.in_units(charged * self._lag_seconds) or 0.0
            costs = costs._replace(draft=[first + catching_up / _PAYBACK_ROUNDS, *later])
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
            expected_scores, min_score, acceptance = [], scores[count - 1] if count else 1.0, 0.0
            growing, last = {}, growing
            for slot, each in last.items():
                if gains := each.select_frontier(drafter.width, min_score):
                    growing[slot], acceptance = each, max(acceptance, each.confidence.outlook)
                    expected_scores += gains
            must_draft = is_first_draft and not round.depth
            if not growing or not (
                must_draft or pays_to_deepen(costs, scores, round, rate, expected_scores, acceptance)
            ):
                break
            self._draft(drafter, growing, round.depth, lag)
            round = Round(round.roots, round.fixed, round.depth + 1)
        return ranked[: max(count, is_first_draft and round.depth > 0)], round.depth

    def _draft(self, drafter: Drafter, growing: dict[int, Candidates], depth: int, lag: int) -> None:
        """Runs the drafter for one more depth of the growing trees, and records its time."""
        started, self._drafter_tried = time.perf_counter(), True
        if depth:
            guesses = drafter.deepen({slot: each.steps() for slot, each in growing.items()})
        else:
            guesses = {slot: [first] for slot, first in drafter.begin(growing).items()}
        for slot, each in growing.items():
            each.add_guesses(guesses[slot])
        seconds = time.perf_counter() - started
        # A block drafter's pass dwarfs its catching up, and a block is often longer than the typical lag.
        if depth or lag <= (MAX_PASS if self._draft_limits.in_one_pass else _TYPICAL_LAG):
            self._costs.time_draft(depth, seconds)
        else:
            self._time_catching_up(lag, seconds)
