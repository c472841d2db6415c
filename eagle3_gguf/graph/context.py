"""What the contexts of all drafters on our graph have in common: the KV cache, the head and the guesses."""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from functools import reduce
from itertools import product
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as TensorType

from eagle3_convert.errors import Eagle3Error
from eagle3_gguf.graph.borrowing import Embedding, find_head, head_scale
from eagle3_gguf.graph.builder import GraphBuilder
from eagle3_gguf.graph.cells import KvCells
from eagle3_gguf.graph.layers import Layers, Queries, allocate_kv_cache
from eagle3_gguf.graph.model import GraphModel
from eagle3_gguf.graph.runner import GraphRunner, Recipe
from eagle3_gguf.llama.batch import Rows
from eagle3_gguf.llama.context import Context
from eagle3_gguf.llama.device_outputs import EXACT_IN_A_FLOAT
from eagle3_gguf.llama.devices import HOST
from eagle3_gguf.llama.footprint import CACHE, COMPUTE, USUAL_DRAFTER_ROWS, WEIGHTS, Footprint
from eagle3_gguf.llama.guess_picker import MAX_GUESSES, GuessPicker, guesses_from_top_k
from eagle3_gguf.llama.handle import Handle
from eagle3_gguf.process.llama_log import logging_call


class GraphContext(Handle):
    """The base class of a drafter's context on our graph. Closing its model or its target closes it.

    The head has a row only for each token that it covers. On a device the graph also takes the top-k, so
    that one small transfer brings back the guesses and the states.
    """

    can_share = True

    def __init__(
        self, model: GraphModel, target: Context, *, cells: int, lanes: int, batch_size: int, threads: int,
        state_width: int,
    ) -> None:  # fmt: skip
        self.model, self.lanes, self.batch_size, self.state_width = model, lanes, batch_size, state_width
        self._vocabulary_size, hardware = target.model.vocabulary_size, model.hardware
        self._cells = KvCells(cells, lanes)
        self._head_scale = head_scale(model, target.model)
        self._head_tokens: list[int] = model.file.drafted_tokens(self._vocabulary_size).tolist()
        self._picker = GuessPicker(np.zeros(len(self._head_tokens), np.float32), hardware.kernels)
        self._output_rows: dict[int, int] = {}  # from a row of the last batch to its row among the outputs
        with logging_call(), ExitStack() as stack:
            self._embed = Embedding(model, target.model, stack)
            self._head, copied = find_head(model, target.model, stack)
            self._cache = allocate_kv_cache(model, self._cells.count, stack)
            self._runner = GraphRunner(
                hardware, threads, target.clock, stack, shares_threads=not target.model.runs_only_our_kernels
            )
            self._allocate(stack)
            self._choose_operations()
            outputs = min(batch_size, USUAL_DRAFTER_ROWS) if model.dry and not model.offloaded else batch_size
            working, inputs = self._runner.reserve(self._largest_graphs(outputs), stack)
            super().__init__(stack.pop_all(), ExitStack.close, [model, target])
        self.footprint: Footprint = Counter({(HOST, COMPUTE): inputs + self._cells.bytes})
        for part, size in ((WEIGHTS, copied), (CACHE, self._cache.bytes), (COMPUTE, working + inputs)):
            self.footprint[hardware.name, part] += size

    def _allocate(self, stack: ExitStack) -> None:
        """Allocates any other tensors that the graphs need."""

    def _largest_graphs(self, outputs: int) -> list[Recipe]:
        """Returns the largest graph of each kind, with about `outputs` rows of logits."""
        raise NotImplementedError

    def _choose_operations(self) -> None:
        """Uses flash attention, and takes the top-k in the graph, as far as the device can."""
        placement, missing = self.model.placement, None
        flash = (True, False) if placement.flash_attention is None else (placement.flash_attention,)
        can_top_k = self.model.offloaded and MAX_GUESSES <= len(self._head_tokens) < EXACT_IN_A_FLOAT
        for self._flash_attention, self._has_top_k in product(flash, (can_top_k, False)):
            if not (missing := self._runner.missing_operation(self._largest_graphs(self.batch_size))):
                return
        remedy = "Drop -fa on" if placement.flash_attention else "Run the drafter on the CPU with -ngld 0"
        raise Eagle3Error(
            f"{self.model.hardware.name} cannot compute the {missing} of {self.model.header.name}. {remedy}."
        )

    def _layers(self, node: GraphBuilder) -> Layers:
        return Layers(
            node, self.model.settings, self.model.weights, self._cache.tensors, self._flash_attention
        )

    def _write_head(self, node: GraphBuilder, normed: int) -> int:
        logits = node("mul_mat", self._head, normed)
        return logits if self._head_scale == 1 else node("scale", logits, self._head_scale)

    def _write_outputs(self, node: GraphBuilder, logits: int, states: int | None, rows: int) -> None:
        """Ends a graph. The "summary" of a row is its state, and then any top-k of its logits."""
        size, parts = len(self._head_tokens), [states] if states else []
        node.output("logits", logits, rows, size)
        if self._has_top_k:
            probabilities = node("soft_max", logits)
            best = node("top_k", probabilities, MAX_GUESSES)
            theirs = node("get_rows", node("reshape_3d", probabilities, 1, size, rows), best)
            parts += node("cast", best, TensorType.F32), node("reshape_2d", theirs, MAX_GUESSES, rows)
        if parts:
            summary = reduce(lambda whole, part: node("concat", whole, part, 0), parts)
            node.output("summary", summary, rows, self.state_width + 2 * MAX_GUESSES * self._has_top_k)

    def _require_open(self) -> None:
        _ = self.pointer  # Reading it raises an error once the context is closed.

    def _start_pass(self, lanes: Sequence[int], tokens: Sequence[int] = (0,)) -> None:
        """Refuses a pass that would read outside a tensor, and drops the outputs of the last."""
        self._require_open()
        if not 0 < len(lanes) <= self.batch_size:
            raise ValueError(f"a batch holds 1 to {self.batch_size} rows")
        if min(tokens) < 0 or max(tokens) >= self._vocabulary_size:
            raise ValueError("a token is outside the vocabulary")
        self._output_rows = {}

    def _attention_inputs(
        self, rows: Queries, lanes: Sequence[int], positions: Sequence[int], *, causal: bool
    ) -> dict[str, Any]:
        """Returns the positions and the masks of some rows, whose cells must have been placed."""
        return {rows.positions: positions} | {
            rows.mask(window): self._cells.mask(lanes, positions, window=window, causal=causal)
            for window in set(self.model.settings.windows)
        }

    def _output_row(self, row: int) -> int:
        self._require_open()
        if row not in self._output_rows:
            raise ValueError(f"row {row} of the last batch has no output")
        return self._output_rows[row]

    def likeliest(self, row: int) -> list[tuple[int, float]]:
        """Returns the likeliest token and any close rivals, in order, with their probabilities."""
        row = self._output_row(row)
        if self._has_top_k:
            ranking = self._runner.output("summary")[row, self.state_width :].tolist()
            guesses = guesses_from_top_k(ranking[:MAX_GUESSES], ranking[MAX_GUESSES:], len(self._head_tokens))
        else:
            logits = self._runner.output("logits")[row]
            guesses = self._picker.pick(logits, logits.ctypes.data)
        return [(self._head_tokens[index], probability) for index, probability in guesses]

    def logits(self, row: int) -> Rows:
        """Returns a row's logits over the target's vocabulary. Tokens that the head lacks get -inf."""
        row, logits = self._output_row(row), np.full(self._vocabulary_size, -np.inf, np.float32)
        logits[self._head_tokens] = self._runner.output("logits")[row]
        return logits

    def states(self, rows: Sequence[int]) -> Rows:
        chosen = [self._output_row(row) for row in rows]
        return self._runner.output("summary")[:, : self.state_width].take(chosen, axis=0)

    @property
    def graphs_reused(self) -> int:
        """The number of passes so far for which no graph had to be built."""
        return self._runner.passes - self._runner.graphs_built

    def hold(self, lane: int) -> None:
        """Does nothing, because a KV cache can roll back without a snapshot."""

    def can_return_to(self, lane: int, length: int) -> bool:
        return True

    def cached(self, lane: int) -> int:
        return self._cells.cached(lane)

    def truncate(self, lane: int, length: int) -> None:
        self._cells.truncate(lane, length)

    def forget_before(self, lane: int, start: int) -> None:
        self._cells.forget_before(lane, start)

    def share(self, source: int, destination: int, start: int, stop: int) -> None:
        self._cells.share(source, destination, start, stop)
