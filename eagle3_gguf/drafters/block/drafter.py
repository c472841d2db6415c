"""DFlash and DSpark: one pass over the last token and some masks drafts a whole chain."""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from eagle3_convert.block.facts import BlockFacts
from eagle3_gguf.drafters.block import checks
from eagle3_gguf.drafters.block.context import BlockContext
from eagle3_gguf.drafters.kind import LONG_WINDOW, SPARE_POSITIONS, DrafterKind, DrafterSizes
from eagle3_gguf.drafters.protocol import DraftLimits, Guesses, Step, draft_chains
from eagle3_gguf.drafters.tree import Tree
from eagle3_gguf.llama.batch import Rows
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.llama.target_context import TargetContext

_MOST_WAITING, _KEPT_WAITING = 256, 32  # positions. Their features are large, and a rehearsal needs a few.
_CPU_ROWS = 8  # each costs time there, and a pass seldom has room for more drafts
_OFF_CHAIN = 0.5  # of its scores, after a token that the Markov head did not expect
_REHEARSAL_STRIDE = 2  # each position takes a pass
_NO_GUESS: Guesses = [(0, 0.0)]

logger = logging.getLogger(__name__)


@dataclass
class _Slot:
    cached: int = 0
    # Observed since: each position's features, and the token after it.
    features: list[Rows] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    anchor: int | None = None  # the last token observed
    # Of the block being read: its rows to come, its last best guess, and the node that follows them all.
    rows: Iterator[Guesses] = field(default_factory=lambda: iter(()))
    best: int = -1
    on_chain: int | None = None


class BlockDrafter:
    """Each slot has one lane, which between calls holds only the target's features: the last `window`."""

    def __init__(
        self, context: BlockContext, *, depth: int | None = None, width: int = 1, window: int = LONG_WINDOW
    ) -> None:
        self.context, self.width = context, width
        self._window = min(window, context.facts.window_on_host or window)
        self.depth = min(depth or context.facts.most_drafts, context.facts.most_drafts)
        self._slots = [_Slot() for _ in range(context.lanes)]

    def observe(self, slot: int, following: list[int], features: Rows) -> None:
        state = self._slots[slot]
        state.tokens += following
        state.features.extend(features)
        state.anchor = following[-1] if following else state.anchor
        if len(state.tokens) > _MOST_WAITING:
            self._inject({slot: len(state.tokens) - _KEPT_WAITING})

    def lag(self, slot: int) -> int:
        return len(self._slots[slot].tokens)

    def catch_up(self, slot: int) -> None:
        self._inject({slot: self.lag(slot)})

    def _inject(self, counts: Mapping[int, int]) -> None:
        """Each slot's oldest waiting positions, in as few passes as hold them."""
        slots = [slot for slot, count in counts.items() for _ in range(count)]
        for first in range(0, len(slots), self.context.batch_size):
            lanes, features = slots[first : first + self.context.batch_size], []
            positions: list[int] = []
            for slot in dict.fromkeys(lanes):
                state, count = self._slots[slot], lanes.count(slot)
                positions += range(state.cached, state.cached + count)
                features += state.features[:count]
                state.cached += count
                del state.tokens[:count], state.features[:count]
            self.context.inject(np.array(features), lanes, positions)
            for slot in set(lanes):
                if (oldest := self._slots[slot].cached - self._window) > 0:
                    self.context.forget_before(slot, oldest)

    def _guesses(self, row: int) -> Guesses:
        guesses = self.context.likeliest(row)
        if not self.context.facts.has_confidence_head:
            return guesses
        (best, probability), *rivals = guesses
        confidence = self.context.confidence(row)
        if not 0 <= confidence <= 1:  # broken weights must not harm the answer
            return [(best, 0.0)]
        # The rivals share what the confidence leaves.
        scale = (1 - confidence) / max(1 - probability, 1e-6)
        return [(best, confidence), *[(token, min(each * scale, confidence)) for token, each in rivals]]

    def begin(self, slots: Collection[int]) -> dict[int, Guesses]:
        self._inject({slot: self.lag(slot) for slot in slots})
        anchors = []
        for slot in slots:
            if (state := self._slots[slot]).anchor is None:
                raise ValueError("a drafter needs a newly observed position to draft from")
            anchors.append((slot, state.cached, state.anchor))
        first = self.context.facts.first_draft_row
        rows = first + self.depth
        at_once = self.context.batch_size // rows
        for start in range(0, len(anchors), at_once):
            self.context.decode_blocks(group := anchors[start : start + at_once], rows)
            for index, (slot, _, _) in enumerate(group):
                guesses = map(self._guesses, range(index * rows + first, (index + 1) * rows))
                # Picking takes time, so it waits to be asked, unless another pass is to overwrite the rows.
                self._slots[slot].rows = iter(list(guesses)) if start + at_once < len(anchors) else guesses
        return {slot: self._next_row(self._slots[slot], on_chain=0) for slot in slots}

    def _next_row(self, state: _Slot, on_chain: int | None) -> Guesses:
        guesses = next(state.rows, _NO_GUESS)
        state.best, state.on_chain = guesses[0][0], on_chain
        return guesses

    def deepen(self, steps: Mapping[int, Sequence[Step]]) -> dict[int, list[Guesses]]:
        """A row sees no draft before it, except that a Markov head sees its own best."""
        deeper = {}
        for slot, its_steps in steps.items():
            state = self._slots[slot]
            expected = (state.on_chain, state.best)
            on_chain = next((node for node, step in enumerate(its_steps) if step == expected), None)
            guesses = off_chain = self._next_row(state, on_chain)
            if self.context.facts.has_markov_head:
                off_chain = [(token, each * _OFF_CHAIN) for token, each in guesses]
            deeper[slot] = [guesses if node == on_chain else off_chain for node in range(len(its_steps))]
        return deeper

    def propose(self, depths: Mapping[int, int]) -> dict[int, Tree]:
        roots = {slot: self._slots[slot].anchor or 0 for slot in depths}
        return draft_chains(self, roots, {slot: min(depth, self.depth) for slot, depth in depths.items()})

    def rehearse(self, slot: int, count: int) -> list[tuple[Guesses, int]]:
        """It does catch up, since that costs it little."""
        state, row, rehearsed = self._slots[slot], self.context.facts.first_draft_row, []
        for left in range(count, 0, -_REHEARSAL_STRIDE):
            anchor, token = state.tokens[-left - 1], state.tokens[-left]
            self._inject({slot: self.lag(slot) - left})
            self.context.decode_blocks([(slot, state.cached, anchor)], row + 1)
            rehearsed.append((self._guesses(row), token))
        return rehearsed

    def copy(self, source: int, slot: int) -> None:
        self.context.truncate(slot, 0)
        original = self._slots[source]
        self._slots[slot] = _Slot(
            original.cached, list(original.features), list(original.tokens), original.anchor
        )
        self.context.share(source, slot, 0, original.cached)

    def truncate(self, slot: int, length: int) -> None:
        state = self._slots[slot]
        state.cached, state.anchor = min(state.cached, length), None
        del state.tokens[length - state.cached :], state.features[length - state.cached :]
        self.context.truncate(slot, state.cached)


def _make(model: LlamaModel, target: TargetContext, sizes: DrafterSizes) -> BlockDrafter:
    facts = BlockFacts.read(model.header)
    if sizes.depth > facts.most_drafts and not model.dry:
        logger.warning("This drafter's block holds %d drafts, so chains are no longer.", facts.most_drafts)
    batch_size = max(sizes.batch_size, sizes.slots, facts.block_size)
    cells = sizes.positions + sizes.slots * SPARE_POSITIONS + batch_size
    context = BlockContext(
        model, target, cells=cells, lanes=sizes.slots, batch_size=batch_size, threads=sizes.threads
    )
    return BlockDrafter(context, depth=sizes.depth, width=sizes.width, window=sizes.window)


def _window(model: LlamaModel) -> int:
    """DeepSeek's layers all have a window. Twice that lets a V4.1 text be cut back a little."""
    facts = BlockFacts.read(model.header)
    return 2 * facts.sliding_window if facts.is_deepseek else max(LONG_WINDOW, facts.sliding_window)


def _reach(model: LlamaModel) -> DraftLimits:
    facts = BlockFacts.read(model.header)
    rows = facts.block_size if model.offloaded else min(facts.block_size, _CPU_ROWS)
    return DraftLimits(rows - facts.first_draft_row, in_one_pass=True)


KIND = DrafterKind(
    recognises=lambda header, _: header.architecture == "dflash",
    check=checks.check_block_target,
    taps=lambda header: list(BlockFacts.read(header).taps),
    make=_make,
    spec_type=lambda header: BlockFacts.read(header).spec_type,
    window=_window,
    reach=_reach,
    kept_positions=lambda sizes: sizes.slots * _MOST_WAITING,
)
