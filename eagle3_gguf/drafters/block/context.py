"""The llama.cpp context of a block drafter."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

from eagle3_convert.block.facts import BlockFacts
from eagle3_gguf.drafters.block import checks
from eagle3_gguf.drafters.block.fp8_rounding import Fp8RoundingHook
from eagle3_gguf.llama.batch import Batch, Rows
from eagle3_gguf.llama.batch_memory import FeatureMemory
from eagle3_gguf.llama.context import Context
from eagle3_gguf.llama.draft_context import LlamaDraftContext
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.llama.output_arrays import floats_at, states_at
from eagle3_gguf.process.library import lib
from eagle3_gguf.process.llama_log import logging_call

Anchor = tuple[int, int, int]  # the lane, the position and the token at which a block starts


class BlockContext(LlamaDraftContext):
    """Writes the target's hidden states straight into its KV cache, where blocks of masks attend to them.

    With `fp8_cache`, keys and values are rounded to FP8 before they are stored, as DeepSeek's code does.
    """

    def __init__(
        self, model: LlamaModel, target: Context, *, cells: int, lanes: int = 1, batch_size: int = 64,
        threads: int = 1, fp8_cache: bool = False,
    ) -> None:  # fmt: skip
        if model.header.architecture != "dflash":
            raise ValueError(f"{model.header.name} is not a dflash model")
        checks.check_block_pair(target.model.header, model.header)
        self.facts = BlockFacts.read(model.header)
        self.feature_width = len(self.facts.taps) * model.width
        self._features = FeatureMemory(batch_size, self.feature_width)
        self._rounding = Fp8RoundingHook(model.header) if fp8_cache else None
        super().__init__(
            model, target, cells=cells, lanes=lanes, batch_size=batch_size, threads=threads,
            state_width=model.width if self.facts.needs_whole_block else 0, catcher=self._rounding,
        )  # fmt: skip

    def _first_pass(self) -> None:
        lib.llama_set_embeddings_nextn(self.pointer, self.facts.has_confidence_head, True)
        lib.llama_set_causal_attn(self.pointer, self.facts.is_causal)
        self.decode_blocks([(0, 0, 0)], self.facts.first_draft_row + 1)

    def _running(self) -> AbstractContextManager[object]:
        """Returns the scope of a pass. Ctrl-C must wait if the pass calls back into Python."""
        return logging_call() if self._rounding else nullcontext()

    def inject(self, features: Rows, lanes: Sequence[int], positions: Sequence[int]) -> None:
        """Caches one row of the target's hidden states at each lane and position."""
        if not 0 < len(features) <= self.batch_size or features.shape != (len(lanes), self.feature_width):
            raise ValueError(f"it takes 1 to {self.batch_size} rows of {self.feature_width} features")
        self._check_lanes(lanes)
        self._output_flags = []
        with self._running():
            self._run(lib.llama_decode, self._features.fill(features, lanes, positions))

    def decode_blocks(self, anchors: Sequence[Anchor], rows: int) -> None:
        """Runs a block after each (lane, position, token). Its outputs stay, but not its cells."""
        if not self.facts.first_draft_row < rows <= self.facts.block_size:  # llama.cpp would skip the heads.
            raise ValueError(f"a block has {self.facts.first_draft_row + 1} to {self.facts.block_size} rows")
        self._decode_blocks(anchors, rows, output=True)

    def _block_states(self, anchors: Sequence[Anchor], rows: int) -> Rows | None:
        """Returns the hidden state that goes with each row of the blocks, if the drafter takes one."""
        return None

    def _decode_blocks(self, anchors: Sequence[Anchor], rows: int, *, output: bool) -> None:
        batch, masks = Batch(), [self.facts.mask_token] * (rows - 1)
        for lane, position, token in anchors:
            batch.extend([token, *masks], position, (lane,), output=output)
        try:
            with self._running():
                self._decode(batch, self._block_states(anchors, rows))
        finally:
            for lane, position, _ in anchors:
                self.truncate(lane, position)

    def confidence(self, row: int) -> float:
        """Returns the probability that the row's draft is accepted, if those before it are."""
        self.check_output(row)
        if not self.facts.has_confidence_head:
            raise ValueError("this drafter has no confidence head")
        return floats_at(states_at(self.pointer), len(self._output_flags), self.model.width).item(row, 0)
