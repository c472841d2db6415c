"""Keeps a small model's KV cache as a tree of tokens, so that no token is decoded twice.

An ordinary model reads nothing of the target, so a draft that is accepted can stay in its KV cache.
Each branch that is cached has a lane, which is a llama.cpp sequence id.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from eagle3_gguf.drafters.kind import ATTENTION_SINKS, MAX_PIGGYBACKED, SPARE_POSITIONS
from eagle3_gguf.drafters.protocol import Guesses
from eagle3_gguf.llama.batch import Batch, Rows

if TYPE_CHECKING:
    from eagle3_gguf.drafters.small_model.context import SmallModelContext

# A prefill leaves this many tokens to the pass that drafts, because the guesses before them matter too.
_LEFT_TO_THE_DRAFT = 4


class Node:
    """One of the small model's tokens, which stands for the whole text that ends with it."""

    __slots__ = ("guesses", "length", "logits", "parent", "token")

    def __init__(self, parent: Node | None = None, token: int = -1) -> None:
        self.parent, self.token = parent or self, token  # The empty text is its own parent.
        self.length: int = parent.length + 1 if parent else 0
        self.guesses: Guesses | None = None  # the tokens that may follow, once it has been decoded
        self.logits: Rows | None = None  # These may be kept too, while it is near the text's end.

    def ancestor(self, length: int) -> Node:
        node = self
        while node.length > length:
            node = node.parent
        return node

    def since(self, ancestor: Node) -> list[Node]:
        """Returns the nodes that lead from an ancestor to this one, without the ancestor."""
        nodes, node = [], self
        while node.length > ancestor.length:
            nodes.append(node)
            node = node.parent
        return nodes[::-1]


_EMPTY = Node()


class Branches:
    """One slot's text, and the branches off it that its lanes hold.

    The model sees at most `window` tokens of the text. Past that it starts again with half as many: the
    first few and the most recent, joined into one text.
    """

    def __init__(self, context: SmallModelContext, lanes: range, window: int) -> None:
        self._context, self._window, self._sinks = context, window, min(ATTENTION_SINKS, window // 4)
        self._tips = dict.fromkeys(lanes, _EMPTY)  # each lane's last token, the least recently used first
        self._tokens: list[int] = []  # the text's tokens within the window
        self._text = [_EMPTY]  # their nodes, by length
        self._skipped = 0  # the tokens that were left out after the attention sinks
        self._children: dict[tuple[Node, int], Node] = {}  # the nodes near the end of the text

    @property
    def end(self) -> Node:
        return self._text[-1]

    def child(self, parent: Node, token: int) -> Node:
        if (node := self._children.get(key := (parent, token))) is None:
            node = self._children[key] = Node(parent, token)
        return node

    def follow(self, node: Node, tokens: Iterable[int]) -> Node:
        for token in tokens:
            node = self.child(node, token)
        return node

    def is_near_the_end(self, node: Node) -> bool:
        """Returns whether a node is among those whose logits are freed once the text has moved on."""
        return (node.parent, node.token) in self._children

    def reaches(self, node: Node) -> bool:
        """Returns whether the KV cache has room for a node."""
        return node.length < len(self._text) + SPARE_POSITIONS

    def set_text(self, tokens: list[int], unchanged: int) -> None:
        """Takes the whole text, whose first `unchanged` tokens are as in the last call."""
        sinks, skipped = self._sinks, self._skipped
        if not self._window // 4 <= len(tokens) - skipped <= self._window or unchanged < sinks + skipped:
            self._skipped = len(tokens) - self._window // 2 if len(tokens) > self._window else 0
        kept = min(unchanged, sinks) if self._skipped != skipped else max(unchanged - skipped, 0)
        old, self._tokens = self._tokens, tokens[:sinks] + tokens[sinks + self._skipped :]
        while kept < min(len(old), len(self._tokens)) and old[kept] == self._tokens[kept]:
            kept += 1
        del self._text[kept + 1 :]
        for token in self._tokens[kept:]:
            self._text.append(self.child(self.end, token))
        oldest = self.end.length - _LEFT_TO_THE_DRAFT
        for key, node in list(self._children.items()):
            if node.length < oldest or not self.reaches(node):
                self._children.pop(key).logits = None
        self._children |= {(node.parent, node.token): node for node in self._text[max(oldest, 1) :]}
        for lane, tip in self._tips.items():
            if tip.length - (fork := self._fork(tip)).length > SPARE_POSITIONS:
                self._roll_back(lane, fork)

    def _is_on_text(self, node: Node) -> bool:
        return node.length < len(self._text) and self._text[node.length] is node

    def _fork(self, node: Node) -> Node:
        """Returns the last node that the text and a branch have in common."""
        while not self._is_on_text(node):
            node = node.parent
        return node

    def _common(self, one: Node, other: Node) -> Node:
        """Returns the last node that two branches have in common."""
        while one is not other:
            if one.length < other.length:
                one, other = other, one
            if self._is_on_text(one):
                return self._fork(other)
            one = one.parent
        return one

    def _roll_back(self, lane: int, node: Node) -> None:
        """Rolls a lane back to one of its nodes, or further if the model cannot return to that one."""
        if self._tips[lane] is not node:
            self._tips[lane] = node.ancestor(self._context.roll_back(lane, node.length))

    def _nearest(self, node: Node) -> tuple[int, Node]:
        """Returns the lane that holds the most of a branch, and the last node of the branch that it holds."""
        held = [(lane, self._common(tip, node)) for lane, tip in self._tips.items()]
        return max(held, key=lambda each: (each[1].length, each[1] is self._tips[each[0]]))

    def _lane_for(self, node: Node, busy: Sequence[int] = ()) -> int:
        """Returns a lane that is not `busy`, after giving it the longest cached prefix of a node's text."""
        source, start = self._nearest(node)
        lane = source
        if lane in busy or self._tips[lane] is not start:
            lane = next(each for each in self._tips if each not in busy)
            self._roll_back(lane, self._common(self._tips[lane], start))
            if lane != source and self._tips[lane] is not start:
                self._context.share(source, lane, self._tips[lane].length, start.length)
                self._tips[lane] = start
        self._tips[lane] = self._tips.pop(lane)
        return lane

    def prefill(self) -> None:
        """Decodes all but the last few tokens of the text."""
        last = self._text[max(self.end.length - _LEFT_TO_THE_DRAFT, 0)]
        lane = self._lane_for(last)
        while (start := self._tips[lane].length) < last.length:
            batch, stop = Batch(), min(start + self._context.batch_size, last.length)
            batch.extend(self._tokens[start:stop], start, (lane,), output=False)
            self._context.decode_tokens(batch)
            self._tips[lane] = self._text[stop]
        self._context.hold(lane)

    def prefill_if_far_behind(self) -> None:
        lane, node = self._nearest(self.end)
        if self.end.length - self._context.nearest(lane, node.length) > MAX_PIGGYBACKED:
            self.prefill()

    def take_steps(self, wanted: Sequence[Node], room: int) -> dict[int, list[Node]]:
        """Returns for some lanes the nodes to decode next, on the way to the first few of the `wanted`."""
        steps: dict[int, list[Node]] = {}
        for node in wanted:
            if room < 1 or len(steps) == len(self._tips):
                break
            # A node that two branches need goes in one pass, and the second branch waits for the next.
            if not any(node.ancestor(nodes[0].length) is nodes[0] for nodes in steps.values()):
                lane = self._lane_for(node.parent, list(steps))
                steps[lane] = node.since(self._tips[lane])[:room]
                room -= len(steps[lane])
        return steps

    def note_decoded(self, steps: Mapping[int, Sequence[Node]]) -> None:
        self._tips |= {lane: nodes[-1] for lane, nodes in steps.items()}

    def copy(self, source: Branches) -> None:
        """Takes the text of another slot, and shares its cells if the model can."""
        self.clear()
        self._tokens, self._text, self._skipped = list(source._tokens), list(source._text), source._skipped
        if self._context.can_share:
            (theirs, node), lane = source._nearest(source.end), next(iter(self._tips))
            self._context.share(theirs, lane, 0, node.length)
            self._tips[lane] = node

    def clear(self) -> None:
        for lane in self._tips:  # After an interrupt, a lane may hold more than its tip says.
            self._context.roll_back(lane, 0)
        self._tips = dict.fromkeys(self._tips, _EMPTY)
        self._tokens, self._text, self._skipped, self._children = [], [_EMPTY], 0, {}


def decode_towards(
    context: SmallModelContext, wanted: Mapping[Branches, Sequence[Node]], *, keep_logits: bool
) -> None:
    """Runs one pass that gives as many of the wanted nodes their guesses as it can, the first ones first."""
    batch, room = Batch(), max(context.batch_size // len(wanted), 1)
    steps = {branches: branches.take_steps(nodes, room) for branches, nodes in wanted.items()}
    rows = [
        (branches, lane, node)
        for branches in steps
        for lane, nodes in steps[branches].items()
        for node in nodes
    ]
    for _, lane, node in rows:
        batch.add(node.token, node.length - 1, (lane,), output=True)
    context.decode_tokens(batch)
    for branches, each in steps.items():
        branches.note_decoded(each)
    for row, (branches, _, node) in enumerate(rows):
        node.guesses = context.likeliest(row)
        if keep_logits and node.guesses[0][1] > 0 and branches.is_near_the_end(node):
            node.logits = context.logits(row)
