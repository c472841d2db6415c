"""The llama.cpp context of an ordinary model that drafts for a larger one."""

from dataclasses import replace
from typing import Any

import numpy as np

from eagle3_gguf.drafters.kind import SPARE_POSITIONS
from eagle3_gguf.llama.batch import Batch
from eagle3_gguf.llama.draft_context import LlamaDraftContext
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.llama.target_context import TargetContext


class SmallModelContext(LlamaDraftContext):
    """A draft model's context. If the model is recurrent, it can roll back only to its last `hold`."""

    def __init__(self, model: LlamaModel, target: TargetContext, **sizes: int) -> None:
        self._snapshots: dict[int, tuple[int, Any]] = {}  # by lane, each with the lane's length
        super().__init__(model, target, **sizes)

    def decode_tokens(self, batch: Batch) -> None:
        if max(batch.tokens) >= (size := self.model.vocabulary_size):
            # A target of the same family may have a few special tokens that the draft model lacks.
            batch = replace(batch, tokens=[token if token < size else 0 for token in batch.tokens])
        self.decode(batch, np.empty((len(batch), 0), np.float32))

    def hold(self, lane: int) -> None:
        if not self.can_roll_back and (length := self.cached(lane)):
            self._snapshots[lane] = length, self.save_state(lane)

    def nearest(self, lane: int, length: int) -> int:
        """Returns the most positions, up to `length`, that a lane could go on from."""
        if self.can_roll_back:
            # A sliding window may lack its oldest few cells after a draft, which is not worth a new prefill.
            is_draft = not self.model.sliding_window or self.cached(lane) - length <= SPARE_POSITIONS
            return length if is_draft or self.can_return_to(lane, length) else 0
        held, _ = self._snapshots.get(lane, (0, None))
        return length if length == self.cached(lane) else held if held <= length else 0

    def roll_back(self, lane: int, length: int) -> int:
        """Rolls a lane back to `nearest`, and returns that."""
        length = self.nearest(lane, length)
        if not length:
            self._snapshots.pop(lane, None)
        elif not self.can_roll_back and length < self.cached(lane):
            self.restore_state(lane, self._snapshots[lane][1])
        self.truncate(lane, length)
        return length
