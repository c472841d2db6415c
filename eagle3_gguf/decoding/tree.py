"""Candidate continuations of a sequence."""

from dataclasses import dataclass, field

ROOT = 0


@dataclass
class Tree:
    """The root is the sequence's last token, and parents come before their children.

    A chain is a tree with one leaf, and plain decoding is a tree with one node.
    """

    tokens: list[int]
    parents: list[int] = field(default_factory=lambda: [-1])
    depths: list[int] = field(default_factory=lambda: [0])
    scores: list[float] = field(default_factory=lambda: [1.0])  # the drafter's probability of the whole path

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

    def leaves_below(self) -> list[list[int]]:
        """For each node, the leaves at or under it, numbered from 0."""
        below: list[list[int]] = [[] for _ in self.tokens]
        inner = set(self.parents)
        for number, node in enumerate(leaf for leaf in range(len(self)) if leaf not in inner):
            while node >= ROOT:
                below[node].append(number)
                node = self.parents[node]
        return below
