"""A draft tree agrees with its paths, and so does the best part of it."""

import numpy as np
import pytest

from eagle3_gguf.drafters.tree import ROOT
from tests.support.trees import path_to, random_tree


@pytest.mark.parametrize("seed", range(50))
def test_trees_agree_with_their_paths(seed):
    random = np.random.default_rng(seed)
    tree = random_tree(random, 0, random.integers(1, 30))
    paths = [path_to(tree, node) for node in range(len(tree))]
    leaves = [node for node in range(len(tree)) if node not in tree.parents]
    assert tree.depths == [len(path) - 1 for path in paths]
    assert tree.leaves_below() == [
        [number for number, leaf in enumerate(leaves) if node in paths[leaf]] for node in range(len(tree))
    ]
    for node in range(1, len(tree)):
        assert tree.child(tree.parents[node], tree.tokens[node]) == node
        assert tree.child(node, tree.tokens[node]) is None
        assert tree.scores[node] <= tree.scores[tree.parents[node]]


@pytest.mark.parametrize("seed", range(50))
def test_the_best_part_of_a_tree_keeps_its_paths_and_starts_with_its_likeliest(seed):
    random = np.random.default_rng(seed)
    tree, leaves = random_tree(random, 0, random.integers(1, 30)), random.integers(1, 6)
    nodes = tree.best_first(leaves)[: random.integers(30)]
    part = tree.part(nodes)

    def paths(tree, nodes):
        return {tuple(tree.tokens[step] for step in path_to(tree, node)): tree.scores[node] for node in nodes}

    assert paths(part, range(1, len(part))) == paths(tree, nodes)
    assert len(part.leaves_below()[ROOT]) <= leaves
    assert sorted(tree.best_first(len(tree))) == list(range(1, len(tree)))
    for node in range(part.spine):
        children = [child for child in range(len(part)) if part.parents[child] == node]
        assert max(children, key=part.scores.__getitem__, default=None) == (
            node + 1 if node + 1 < part.spine else None
        )
