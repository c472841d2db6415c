"""What the round loop asks of a drafter."""

from collections.abc import Mapping
from typing import Protocol

from eagle3_gguf.decoding.tree import Tree
from eagle3_gguf.llama.batch import Rows


class Drafter(Protocol):
    """Follows several sequences, each in its own slot."""

    def observe(self, slot: int, following: list[int], features: Rows) -> None:
        """Take the next settled positions: the target's taps at each, and the token that came after it."""

    def propose(self, depths: Mapping[int, int]) -> dict[int, Tree]:
        """A tree of at most the given depth for each slot, rooted at the last token observed there."""

    def truncate(self, slot: int, length: int) -> None:
        """Forget all but the first `length` positions. Observe another before proposing again."""
