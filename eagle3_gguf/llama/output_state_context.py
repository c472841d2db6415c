"""The context of a target whose drafter reads the final state only where a token is drawn."""

from typing import Any

import numpy as np

from eagle3_gguf.llama.batch import Rows
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.llama.output_arrays import floats_at, states_at
from eagle3_gguf.llama.target_context import TargetContext
from eagle3_gguf.process.library import lib


class OutputStateContext(TargetContext):
    """Hands out the final state of the rows that have logits, and zeros for the others.

    Many layers of Gemma 4's smaller models write no keys or values. llama.cpp skips those layers for the rest
    of a prompt, but only if nothing asks for every row's state.
    """

    def __init__(self, model: LlamaModel, **options: Any) -> None:
        super().__init__(model, **options)
        if not model.dry:
            lib.llama_set_embeddings_nextn(self.pointer, True, True)

    def _hidden_states(self, tap: int, size: int) -> Rows:
        states = np.zeros((size, self.model.final_width), np.float32)
        if count := sum(self._output_flags):
            states[self._output_flags] = floats_at(states_at(self.pointer), count, self.model.final_width)
        return states
