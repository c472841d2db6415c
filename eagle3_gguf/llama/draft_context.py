"""The context of any drafter: it takes tokens with a state each, and gives guesses and new states."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from eagle3_gguf.llama.batch import Batch, Rows
from eagle3_gguf.llama.context import Context, floats_at, giving_address
from eagle3_gguf.llama.guess_picker import GuessPicker, pick_among
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.process.library import lib
from eagle3_gguf.process.llama_log import logging_call

_LISTED = 16  # on a device, a guess's probability is its share of so many

states_at = giving_address(lib.llama_get_embeddings_nextn)


class LlamaDraftContext(Context):
    """It may borrow from the target, so closing that closes this. A plain model's states have no width."""

    def __init__(
        self, model: LlamaModel, target: Context, *, cells: int, lanes: int, batch_size: int, threads: int,
        state_width: int = 0, **options: Any,
    ) -> None:  # fmt: skip
        super().__init__(
            model, cells=cells, lanes=lanes, batch_size=batch_size, outputs=batch_size, threads=threads,
            other=target, state_width=state_width, **options,
        )  # fmt: skip
        self.state_width = state_width
        if model.dry:
            return
        self.listed, self._known_tokens = _LISTED, target.model.vocabulary_size
        with logging_call():
            self._first_pass()
            self.truncate(0, 0)
        sample = self.logits(0)
        sample[target.model.vocabulary_size :] = -np.inf
        self._picker = GuessPicker(sample, model.kernels)
        self._decoded = []

    def _first_pass(self) -> None:
        """Sizes the buffers, and shows which tokens the head covers."""
        if self.state_width:
            lib.llama_set_embeddings_nextn(self.pointer, True, True)
        self.decode(Batch([0], [0], [[0]], [True]), np.zeros((1, self.state_width), np.float32))

    def encode(self, features: Rows) -> Rows:
        """The states for some of the target's features."""
        return features

    def decode(self, batch: Batch, states: Rows) -> None:
        if states.shape != (len(batch), self.state_width):
            raise ValueError(f"the decoder takes a state of width {self.state_width} with each token")
        if any(batch.outputs) and not all(batch.outputs):
            # Drafters' graphs never select rows, so llama.cpp would hand back the first ones.
            raise ValueError("a drafter's batch asks for every output or for none")
        self._decode(batch, states if self.state_width else None)

    def hold(self, lane: int) -> None:
        """Warns that the lane will be cut back to its present length. Only a recurrent state has to care."""

    def likeliest(self, row: int) -> list[tuple[int, float]]:
        """The first choice and any close rivals, with their probabilities, in order."""
        if (listed := self.shortlist(row, _LISTED)) and (known := listed.tokens < self._known_tokens).any():
            return pick_among(listed.tokens[known], listed.logits[known])
        address = self._logits_address(row)
        return self._picker.pick(floats_at(address, self.model.vocabulary_size), address)

    def states(self, rows: Sequence[int]) -> Rows:
        """As they feed the next depth."""
        for row in rows:
            self.check_output(row)
        if not self.state_width:
            return np.empty((len(rows), 0), np.float32)
        return floats_at(states_at(self.pointer), len(self._decoded), self.state_width).take(rows, axis=0)
