"""The llama.cpp context of an EAGLE-3 drafter."""

from collections.abc import Sequence

import numpy as np

from eagle3_convert.eagle3.dialects import TAP_COUNT
from eagle3_gguf.drafters.eagle3.checks import check_eagle3_pair
from eagle3_gguf.drafters.eagle3.cpu_operations import CpuOperations
from eagle3_gguf.llama.batch import Batch, Rows
from eagle3_gguf.llama.batch_memory import RowMemory
from eagle3_gguf.llama.draft_context import LlamaDraftContext
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.llama.output_arrays import floats_at, states_at
from eagle3_gguf.llama.target_context import TargetContext
from eagle3_gguf.process.library import lib

# For each row that it encodes, llama.cpp clears a row of logits that it never fills.
_MAX_ENCODED_ON_A_CPU = 12


class Eagle3Context(LlamaDraftContext):
    """Runs llama.cpp's two EAGLE-3 graphs, and the CPU-side operations around them.

    The encoder graph fuses the target's hidden states with `fc`. The decoder graph is one layer, the head
    and the `d2t` scatter.
    """

    _has_one_layer = True

    def __init__(
        self, model: LlamaModel, target: TargetContext, *, cells: int, lanes: int = 1, batch_size: int = 64,
        threads: int = 1,
    ) -> None:  # fmt: skip
        if model.header.architecture != "eagle3":
            raise ValueError(f"{model.header.name} is not an eagle3 model")
        check_eagle3_pair(target.model.header, model.header)
        self._on_cpu = CpuOperations(model)
        self.wiring = self._on_cpu.wiring
        self.feature_width = len(self.wiring.taps) * target.model.width
        self._features = RowMemory(batch_size, TAP_COUNT * self.wiring.graph_width)
        super().__init__(
            model, target, cells=cells, lanes=lanes, batch_size=batch_size, threads=threads,
            state_width=model.width,
        )  # fmt: skip

    def _first_pass(self) -> None:
        lib.llama_set_embeddings_nextn(self.pointer, True, True)
        self.decode(
            Batch([0], [0], [[0]], [True]), self.encode(np.zeros((1, self.feature_width), np.float32))
        )

    def encode(self, features: Rows) -> Rows:
        """Fuses the target's hidden states into the drafter's input states."""
        if not 0 < len(features) <= self.batch_size or features.shape[1:] != (self.feature_width,):
            raise ValueError(
                f"the encoder takes 1 to {self.batch_size} rows of {self.feature_width} features"
            )
        if len(features) > _MAX_ENCODED_ON_A_CPU and not self.model.offloaded:
            starts = range(0, len(features), _MAX_ENCODED_ON_A_CPU)
            return np.concatenate([self.encode(features[at : at + _MAX_ENCODED_ON_A_CPU]) for at in starts])
        self._output_flags = []
        self._run(lib.llama_encode, self._features.fill(self._on_cpu.before_fc(features)))
        fused = floats_at(states_at(self.pointer), len(features), self.model.width).copy()
        return self._on_cpu.after_fc(fused)

    def states(self, rows: Sequence[int]) -> Rows:
        return self._on_cpu.between_depths(super().states(rows))
