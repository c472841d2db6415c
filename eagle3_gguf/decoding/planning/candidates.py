"""This module merges a round's proposals from the lookup, a grammar and the drafter into one scored tree."""

import math

from eagle3_gguf.decoding.planning.calibration import Calibrator, Confidence, Evidence, log_odds
from eagle3_gguf.drafters.grammar import GrammarScout
from eagle3_gguf.drafters.lookup import Lookup
from eagle3_gguf.drafters.lookups import Lookups, Matches
from eagle3_gguf.drafters.protocol import Guesses, Step
from eagle3_gguf.drafters.tree import ROOT, Tree

MIN_SCORE = 0.03  # A node with a lower score is not worth verifying on any machine.
_MIN_LOOKUP_SCORE = 0.25
_MAX_MATCH_LENGTH = 128  # in tokens; a longer match is no stronger evidence

# A token, its predicted acceptance probability, and the calibrator and evidence to update with the outcome.
_Prediction = tuple[int, float, Calibrator, Evidence]


class Candidates:
    """One sequence's tree of candidate tokens for one round.

    A node's score is the probability that its whole path is accepted. Its children divide that score among
    them in turn: first the lookup's token, then the drafter's guesses in order.
    """

    def __init__(
        self, root: int, lookup: Lookup | Lookups | None, confidence: Confidence, max_depth: int,
        scout: GrammarScout | None = None,
    ) -> None:  # fmt: skip
        self.tree = Tree([root])
        lookup = Lookups(lookup) if isinstance(lookup, Lookup) else lookup
        self._lookup, self.confidence, self._max_depth = lookup, confidence, max_depth
        self.first_guess: int | None = None  # the drafter's best guess after the root, if it ran
        self._matches: dict[int, Matches] = {}
        self._looked_up: dict[int, tuple[int, _Prediction]] = {}  # each parent's child from the lookup
        # by parent, for the nodes that the drafter has expanded
        self._predictions: dict[int, list[_Prediction]] = {}
        self._expanded = [ROOT]  # the nodes that the drafter expanded last
        self._frontier: list[tuple[int, int]] = []  # their children, each with its parent's index among them
        if lookup:
            self._look_up(lookup, ROOT, lookup.match(), scout)

    def _look_up(
        self, lookup: Lookups, node: int, matches: Matches, scout: GrammarScout | None = None
    ) -> None:
        """Adds the lookup's chain below `node`, for as long as its score stays high enough.

        With a `scout`, the chain keeps to the grammar, and takes the text that the grammar forces.
        """
        tree = self.tree
        while True:
            self._matches[node] = matches
            if tree.depths[node] >= self._max_depth or tree.scores[node] < _MIN_LOOKUP_SCORE:
                return
            guess = lookup.guess(matches)
            prediction = self._within_grammar(scout, guess) if scout else guess and self._copied(*guess)
            if not prediction:
                return
            child = tree.add(node, prediction[0], prediction[1])
            self._looked_up[node] = child, prediction
            node, matches = child, lookup.follow(matches, prediction[0])

    def _copied(self, token: int, continuations: int, length: int) -> _Prediction:
        evidence = (1.0, math.log(min(length, _MAX_MATCH_LENGTH)), float(continuations > 1))
        return token, self.confidence.lookup.chance(evidence), self.confidence.lookup, evidence

    def _within_grammar(self, scout: GrammarScout, guess: tuple[int, int, int] | None) -> _Prediction | None:
        """Advances the scout by the likelier of the lookup's token and the forced one, if it is allowed."""
        options = [self._copied(*guess)] if guess else []
        if forced := scout.forced():
            # Where the forced text ends, only the lookup knows how its last token merges with what follows.
            evidence = (1.0, float(forced.is_inside), float(guess is not None and guess[0] == forced.token))
            calibrator = self.confidence.forced
            options.append((forced.token, calibrator.chance(evidence), calibrator, evidence))
        options.sort(key=lambda option: -option[1])
        return next((option for option in options if scout.advance(option[0])), None)

    def add_guesses(self, guesses: list[Guesses]) -> None:
        """Adds the drafter's guesses: below the root at first, then below the nodes of the last `steps`."""
        if not self._predictions:
            self.first_guess = guesses[0][0][0]
        self._frontier = [
            (child, index)
            for index, (node, node_guesses) in enumerate(zip(self._expanded, guesses, strict=True))
            for child in self._add_children(node, node_guesses)
        ]

    def _add_children(self, node: int, guesses: Guesses) -> list[int]:
        tree, confidence = self.tree, self.confidence
        children: list[int] = []
        predictions = self._predictions[node] = []
        # `remaining` is the acceptance probability, and `unclaimed` the drafter's own probability, that the
        # earlier siblings have left.
        remaining = unclaimed = 1.0
        if node in self._looked_up:
            child, (token, chance, _, _) = self._looked_up[node]
            probability = dict(guesses).get(token, 0.0)
            evidence = (1.0, log_odds(chance), log_odds(probability))
            predictions.append((token, chance := confidence.both.chance(evidence), confidence.both, evidence))
            self._rescore(child, tree.scores[node] * chance)
            children.append(child)
            guesses = [guess for guess in guesses if guess[0] != token]
            remaining, unclaimed = 1 - chance, 1 - probability
        for rank, (token, probability) in enumerate(guesses):
            evidence = (1.0, log_odds(probability / max(unclaimed, 1e-6)), float(node != ROOT))
            chance = confidence.drafter.chance(evidence)
            if rank == 0 and node == ROOT:
                confidence.note_best_guess(chance)
            elif tree.scores[node] * remaining * chance < MIN_SCORE:
                break
            predictions.append((token, chance, confidence.drafter, evidence))
            children.append(child := tree.add(node, token, remaining * chance))
            if self._lookup and tree.scores[child] >= _MIN_LOOKUP_SCORE:
                matches = self._matches.get(node, self._lookup.no_matches)
                self._look_up(self._lookup, child, self._lookup.follow(matches, token))
            remaining, unclaimed = remaining * (1 - chance), unclaimed - probability
        return children

    def _rescore(self, node: int, score: float) -> None:
        """Sets a node's score and updates its descendants.

        The drafter has not expanded the node yet, so only the lookup's chain lies below it.
        """
        scores = self.tree.scores
        scores[node] = score
        while node in self._looked_up:
            child, prediction = self._looked_up[node]
            scores[child], node = scores[node] * prediction[1], child

    def select_frontier(self, width: int, least: float) -> list[float]:
        """Selects up to `width` nodes to expand next: the best one, and others that score `least` or more.

        Returns the score that the drafter is expected to add below each of them.
        """
        scores, acceptance = self.tree.scores, self.confidence.outlook
        if not self._predictions:
            return [acceptance * self._lookup_miss_chance(ROOT)] if self._max_depth else []
        if not self._frontier or self.tree.depths[self._frontier[0][0]] >= self._max_depth:
            return []
        self._frontier.sort(key=lambda child: -scores[child[0]])
        self._frontier[1:] = [child for child in self._frontier[1:width] if scores[child[0]] >= least]
        return [scores[node] * acceptance * self._lookup_miss_chance(node) for node, _ in self._frontier]

    def _lookup_miss_chance(self, node: int) -> float:
        return 1 - self._looked_up[node][1][1] if node in self._looked_up else 1.0

    def steps(self) -> list[Step]:
        """Returns the nodes of the last `select_frontier`, in the form that the drafter takes."""
        self._expanded = [node for node, _ in self._frontier]
        return [(parent, self.tree.tokens[node]) for node, parent in self._frontier]

    def learn(self, tokens: list[int]) -> None:
        """Trains the calibrators on the tokens that followed the root.

        Those tokens show which candidates were right, whether or not the candidates were verified.
        """
        node: int | None = ROOT
        for actual in tokens:
            if node is None:
                return
            if node in self._looked_up:
                token, chance, calibrator, evidence = self._looked_up[node][1]
                calibrator.learn(evidence, chance, token == actual)
            for token, chance, calibrator, evidence in self._predictions.get(node, ()):
                calibrator.learn(evidence, chance, token == actual)
                if token == actual:
                    break
            node = self.tree.child(node, actual)
