"""Everything that the lookup and the drafter propose for one round, in one tree under one kind of score."""

import math

from eagle3_gguf.decoding.planning.calibration import Calibrator, Confidence, Evidence, log_odds
from eagle3_gguf.drafters.lookup import NO_MATCH, Lookup, Match
from eagle3_gguf.drafters.protocol import Guesses, Step
from eagle3_gguf.drafters.tree import ROOT, Tree

LEAST_SCORE = 0.03  # worth a place in a pass on no machine
_LEAST_SCORE_TO_LOOK_UP = 0.25
_LONG_MATCH = 32  # tokens. A longer one says no more.

# A token, the chance given to it, and what to teach once the outcome is known.
_Bet = tuple[int, float, Calibrator, Evidence]


class Candidates:
    """A node's children share its score out in turn: first the lookup's, then the drafter's in order."""

    def __init__(self, root: int, lookup: Lookup | None, confidence: Confidence, max_depth: int) -> None:
        self.tree = Tree([root])
        self._lookup, self.confidence, self._max_depth = lookup, confidence, max_depth
        self.first_guess: int | None = None  # the drafter's, if it was asked
        self._matches: dict[int, Match] = {}
        self._looked_up: dict[int, tuple[int, _Bet]] = {}  # by parent, with the child
        self._bets: dict[int, list[_Bet]] = {}  # by parent, where the drafter has guessed
        self._drafted = [ROOT]  # the nodes that the drafter guessed after last
        self._next: list[tuple[int, int]] = []  # their children, each with its parent's index among them
        if lookup:
            self._look_up(lookup, ROOT, lookup.match())

    def _look_up(self, lookup: Lookup, node: int, match: Match) -> None:
        tree, odds = self.tree, self.confidence.lookup
        while guess := lookup.guess(match):
            self._matches[node] = match
            if tree.depths[node] >= self._max_depth or tree.scores[node] < _LEAST_SCORE_TO_LOOK_UP:
                break
            token, rivals = guess
            evidence = (1.0, math.log(min(match[1], _LONG_MATCH)), float(rivals > 1))
            child = tree.add(node, token, chance := odds.chance(evidence))
            self._looked_up[node] = child, (token, chance, odds, evidence)
            node, match = child, lookup.follow(match, token)

    def add_guesses(self, guesses: list[Guesses]) -> None:
        """After the root at first, and then after the nodes of the last `steps`."""
        if not self._bets:
            self.first_guess = guesses[0][0][0]
        self._next = [
            (child, index)
            for index, (node, its_guesses) in enumerate(zip(self._drafted, guesses, strict=True))
            for child in self._add_children(node, its_guesses)
        ]

    def _add_children(self, node: int, guesses: Guesses) -> list[int]:
        tree, confidence = self.tree, self.confidence
        children: list[int] = []
        bets = self._bets[node] = []
        left = unclaimed = 1.0  # of the chance to be accepted, and of the drafter's probability
        if node in self._looked_up:
            child, (token, chance, _, _) = self._looked_up[node]
            probability = dict(guesses).get(token, 0.0)
            evidence = (1.0, log_odds(chance), log_odds(probability))
            bets.append((token, chance := confidence.both.chance(evidence), confidence.both, evidence))
            self._rescore(child, tree.scores[node] * chance)
            children.append(child)
            guesses = [guess for guess in guesses if guess[0] != token]
            left, unclaimed = 1 - chance, 1 - probability
        for rank, (token, probability) in enumerate(guesses):
            evidence = (1.0, log_odds(probability / max(unclaimed, 1e-6)), float(node != ROOT))
            chance = confidence.drafter.chance(evidence)
            if rank == 0 and node == ROOT:
                confidence.note_best_guess(chance)
            elif tree.scores[node] * left * chance < LEAST_SCORE:
                break
            bets.append((token, chance, confidence.drafter, evidence))
            children.append(child := tree.add(node, token, left * chance))
            if self._lookup and tree.scores[child] >= _LEAST_SCORE_TO_LOOK_UP:
                self._look_up(
                    self._lookup, child, self._lookup.follow(self._matches.get(node, NO_MATCH), token)
                )
            left, unclaimed = left * (1 - chance), unclaimed - probability
        return children

    def _rescore(self, node: int, score: float) -> None:
        """Below a node that the drafter has not reached there is only the lookup's chain."""
        scores = self.tree.scores
        scores[node] = score
        while node in self._looked_up:
            child, bet = self._looked_up[node]
            scores[child], node = scores[node] * bet[1], child

    def prospects(self, width: int, least: float) -> list[float]:
        """Picks the nodes to guess after next: the best, and others that score `least`. Returns the score
        that the drafter can be expected to add after each."""
        scores, outlook = self.tree.scores, self.confidence.outlook
        if not self._bets:
            return [outlook * self._left_by_lookup(ROOT)] if self._max_depth else []
        if not self._next or self.tree.depths[self._next[0][0]] >= self._max_depth:
            return []
        self._next.sort(key=lambda child: -scores[child[0]])
        self._next[1:] = [child for child in self._next[1:width] if scores[child[0]] >= least]
        return [scores[node] * outlook * self._left_by_lookup(node) for node, _ in self._next]

    def _left_by_lookup(self, node: int) -> float:
        return 1 - self._looked_up[node][1][1] if node in self._looked_up else 1.0

    def steps(self) -> list[Step]:
        """The nodes of the last `prospects`, for the drafter."""
        self._drafted = [node for node, _ in self._next]
        return [(parent, self.tree.tokens[node]) for node, parent in self._next]

    def learn(self, tokens: list[int]) -> None:
        """From the tokens that came after the root. They judge the candidates, verified or not."""
        node: int | None = ROOT
        for actual in tokens:
            if node is None:
                return
            if node in self._looked_up:
                token, chance, odds, evidence = self._looked_up[node][1]
                odds.learn(evidence, chance, token == actual)
            for token, chance, odds, evidence in self._bets.get(node, ()):
                odds.learn(evidence, chance, token == actual)
                if token == actual:
                    break
            node = self.tree.child(node, actual)
