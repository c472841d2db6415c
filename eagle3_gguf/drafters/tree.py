"""The tree of drafts that one pass verifies."""

from collections.abc import Iterable
from dataclasses import dataclass, field

ROOT = 0


@dataclass
class Tree:
    """Holds the drafts. The root is the sequence's last token, and parents come before their children.

    A chain is a tree with one leaf, and plain decoding is a tree with one node.
    """

    tokens: list[int]
    parents: list[int] = field(default_factory=lambda: [-1])
    depths: list[int] = field(default_factory=lambda: [0])
    scores: list[float] = field(default_factory=lambda: [1.0])  # the probability of each whole path

    def __len__(self) -> int:
        return len(self.tokens)

    def add(self, parent: int, token: int, probability: float) -> int:
        self.tokens.append(token)
        self.parents.append(parent)
        self.depths.append(self.depths[parent] + 1)
        self.scores.append(self.scores[parent] * probability)
        return len(self) - 1

    def child(self, parent: int, token: int) -> int | None:
        for node in range(parent + 1, len(self)):
            if self.parents[node] == parent and self.tokens[node] == token:
                return node
        return None

    @property
    def is_chain(self) -> bool:
        return self.depths[-1] == len(self.depths) - 1

    @property
    def spine(self) -> int:
        """The number of nodes in the first branch, including the root."""
        return next((node for node, depth in enumerate(self.depths) if depth != node), len(self))

    def best_first(self, leaves: int) -> list[int]:
        """Returns the drafts by falling score, without any that would take the tree past `leaves`."""
        nodes = sorted(range(1, len(self.tokens)), key=self.scores.__getitem__, reverse=True)
        if len(nodes) <= leaves:
            return nodes
        has_child, kept = {ROOT: False}, []
        for node in nodes:
            branches = has_child.get(self.parents[node])
            if branches is not None and leaves > branches:
                has_child[self.parents[node]], has_child[node] = True, False
                leaves -= branches
                kept.append(node)
        return kept

    def part(self, nodes: Iterable[int]) -> "Tree":
        """Returns the subtree of `nodes`, which lists parents first. Its first branch is numbered first."""
        spine = [ROOT]
        branches: list[int] = []
        for node in nodes:
            (spine if self.parents[node] == spine[-1] else branches).append(node)
        order = spine + branches
        parents = [*range(-1, len(spine) - 1), *[order.index(self.parents[node]) for node in branches]]
        tokens, depths, scores = [], [], []
        for node in order:
            tokens.append(self.tokens[node])
            depths.append(self.depths[node])
            scores.append(self.scores[node])
        return Tree(tokens, parents, depths, scores)

    def leaves_below(self) -> list[list[int]]:
        """Returns for each node the leaves at or under it, which are numbered from 0."""
        below: list[list[int]] = [[] for _ in self.tokens]
        inner = set(self.parents)
        for number, node in enumerate(leaf for leaf in range(len(self)) if leaf not in inner):
            while node >= ROOT:
                below[node].append(number)
                node = self.parents[node]
        return below
