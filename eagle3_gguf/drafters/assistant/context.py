"""The llama.cpp context of an assistant, which has no KV cache of its own."""

import numpy as np

from eagle3_convert.assistant.facts import check_shared_cache
from eagle3_gguf.llama.batch import Batch
from eagle3_gguf.llama.draft_context import LlamaDraftContext
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.llama.target_context import TargetContext
from eagle3_gguf.process.library import lib


class AssistantContext(LlamaDraftContext):
    """Runs the assistant over its target's KV cache, with the target's lanes.

    A pass writes nothing to that cache, and llama.cpp ignores any edit that is made through this context.
    Every token of a lane must be at the position after the last one that the target holds there.
    """

    def __init__(self, model: LlamaModel, target: TargetContext, *, rows: int, threads: int) -> None:
        check_shared_cache(target.model.header, model.header)
        self._target, batch_size = target, max(rows, target.lanes)
        # llama.cpp takes the number of cells from the target.
        super().__init__(
            model, target, cells=batch_size, lanes=target.lanes, batch_size=batch_size, threads=threads,
            state_width=model.final_width, of_head=True,
        )  # fmt: skip

    def _first_pass(self) -> None:
        """Puts a token in the target's empty cache for the pass, since attention to nothing is undefined."""
        lib.llama_set_embeddings_nextn(self.pointer, True, True)
        self._target.decode(Batch([0], [0], [[0]], [True]))
        self._target.wait()
        self.decode(Batch([0], [1], [[0]], [True]), np.zeros((1, self.state_width), np.float32))
        self.wait()
        self._target.truncate(0, 0)
