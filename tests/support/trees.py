"""Makes random draft trees, and walks them."""

import numpy as np

from eagle3_gguf.drafters.tree import ROOT, Tree


def random_tree(random, root, size):
    tree = Tree([root])
    for token in random.choice(np.arange(3, 259), size - 1, replace=False):
        tree.add(int(random.integers(len(tree))), int(token), random.uniform())
    return tree


def path_to(tree, node):
    return [*path_to(tree, tree.parents[node]), node] if node >= ROOT else []
