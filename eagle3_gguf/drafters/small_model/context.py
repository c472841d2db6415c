"""The llama.cpp context of an ordinary model that drafts for a larger one."""

from dataclasses import replace
from typing import Any

from eagle3_gguf.llama.batch import Batch, Rows
from eagle3_gguf.llama.draft_context import LlamaDraftContext
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.llama.target_context import TargetContext


class SmallModelContext(LlamaDraftContext):
    """A draft model's context. If the model is recurrent, it can roll back only to its last `hold`."""

    def __init__(self, model: LlamaModel, target: TargetContext, **sizes: int) -> None:
        self._snapshots: dict[int, tuple[int, Any]] = {}  # by lane, each with the lane's length
        super().__init__(model, target, **sizes)

    def decode(self, batch: Batch, states: Rows) -> None:
        if max(batch.tokens) >= (size := self.model.vocabulary_size):
            # The target may have a few special tokens that the draft model lacks.
            batch = replace(batch, tokens=[token if token < size else 0 for token in batch.tokens])
        super().decode(batch, states)

    def hold(self, lane: int) -> None:
        if not self.can_roll_back:
            self._snapshots[lane] = self.cached(lane), self.save_state(lane)

    def truncate(self, lane: int, length: int) -> None:
        held, state = self._snapshots.pop(lane, (-1, None))
        if held == length < self.cached(lane):
            self.restore_state(lane, state)
        super().truncate(lane, length)
