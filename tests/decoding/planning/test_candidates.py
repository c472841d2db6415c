"""The lookup's and the drafter's guesses are merged into one scored tree."""

from eagle3_gguf.decoding.planning.calibration import Confidence
from eagle3_gguf.decoding.planning.candidates import Candidates
from eagle3_gguf.drafters.lookup import Lookup
from eagle3_gguf.drafters.tree import ROOT


def test_the_lookup_and_the_drafter_share_one_tree():
    def scores(*guesses):
        candidates = Candidates(2, Lookup([1, 2, 3, 4, 5, 8, 9, 1, 2]), Confidence.untrained(), max_depth=3)
        if guesses:
            candidates.add_guesses([list(guesses)])
        tree = candidates.tree
        assert (
            sum(score for score, parent in zip(tree.scores, tree.parents, strict=True) if parent == ROOT) < 1
        )
        assert len(set(tree.tokens)) == len(tree)
        return dict(zip(tree.tokens[1:], tree.scores[1:], strict=True))

    alone, agreed, disputed = scores(), scores((3, 0.8), (7, 0.1)), scores((8, 0.9))
    assert list(alone) == [3, 4, 5]
    assert all(agreed[token] > alone[token] > disputed[token] for token in alone)
    assert disputed[8] > disputed[3]
    assert 9 in disputed  # the lookup goes on from the drafter's token
