"""The `DraftContext` of every drafter that llama.cpp runs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from eagle3_gguf.llama.batch import Batch, Rows
from eagle3_gguf.llama.context import Context
from eagle3_gguf.llama.footprint import USUAL_DRAFTER_ROWS
from eagle3_gguf.llama.guess_picker import GuessPicker, pick_among
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.llama.output_arrays import floats_at, states_at
from eagle3_gguf.process.library import lib
from eagle3_gguf.process.llama_log import logging_call

_DEVICE_TOP_K = 16  # On a device, a guess's probability is normalised over this many tokens.


class LlamaDraftContext(Context):
    """Takes tokens with a hidden state each, and gives guesses and new hidden states.

    It may borrow tensors from the target, so closing the target closes it. An ordinary model takes tokens
    alone, so its states have a width of 0. It guesses among the first `guessed_tokens` ids, which are by
    default the target's.
    """

    default_top_k = _DEVICE_TOP_K

    def __init__(
        self, model: LlamaModel, target: Context, *, cells: int, lanes: int, batch_size: int, threads: int,
        state_width: int = 0, guessed_tokens: int | None = None, **options: Any,
    ) -> None:  # fmt: skip
        super().__init__(
            model, cells=cells, lanes=lanes, batch_size=batch_size, outputs=batch_size, threads=threads,
            other=target, state_width=state_width, **options,
        )  # fmt: skip
        self.state_width = state_width
        if model.dry:
            return
        self._guessed_tokens = guessed_tokens or target.model.vocabulary_size
        with logging_call():
            self._first_pass()
            self.truncate(0, 0)
        sample = self.logits(0)
        sample[self._guessed_tokens :] = -np.inf
        self._picker = GuessPicker(sample, model.kernels)
        self._output_flags = []

    def _written_output_rows(self) -> int:
        """Returns fewer rows on the host, since a drafter seldom asks for more."""
        return self.max_outputs if self._devices else min(self.max_outputs, USUAL_DRAFTER_ROWS)

    def _first_pass(self) -> None:
        """Runs a pass that sizes the buffers, and that shows which tokens the head covers."""
        if self.state_width:
            lib.llama_set_embeddings_nextn(self.pointer, True, True)
        self.decode(Batch([0], [0], [[0]], [True]), np.zeros((1, self.state_width), np.float32))

    def encode(self, features: Rows) -> Rows:
        """Returns the drafter's input states for some of the target's hidden states."""
        return features

    def decode(self, batch: Batch, states: Rows) -> None:
        """Runs one pass over tokens and their states."""
        if states.shape != (len(batch), self.state_width):
            raise ValueError(f"the decoder takes a state of width {self.state_width} with each token")
        if any(batch.outputs) and not all(batch.outputs):
            # Drafters' graphs never select rows, so llama.cpp would hand back the first ones.
            raise ValueError("a drafter's batch asks for every output or for none")
        self._decode(batch, states if self.state_width else None)

    def hold(self, lane: int) -> None:
        """Does nothing, because a KV cache can roll back without a snapshot."""

    def likeliest(self, row: int) -> list[tuple[int, float]]:
        """Returns the likeliest token and any close rivals, in order, with their probabilities."""
        top = self.top_k(row, _DEVICE_TOP_K)
        if top and (known := top.tokens < self._guessed_tokens).any():
            return pick_among(top.tokens[known], top.logits[known])
        address = self._logits_address(row)
        return self._picker.pick(floats_at(address, self.model.vocabulary_size), address)

    def states(self, rows: Sequence[int]) -> Rows:
        """Returns the output states of some rows, which are the inputs of the next depth."""
        for row in rows:
            self.check_output(row)
        if not self.state_width:
            return np.empty((len(rows), 0), np.float32)
        all_states = floats_at(states_at(self.pointer), len(self._output_flags), self.state_width)
        return all_states.take(rows, axis=0)
