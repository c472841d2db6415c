"""The context of a DFlash or DSpark drafter on our own graph."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import reduce
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as TensorType

from eagle3_convert.block.facts import BlockFacts
from eagle3_gguf.drafters.block.checks import check_block_pair
from eagle3_gguf.drafters.block.context import Anchor
from eagle3_gguf.ggml.bindings import call
from eagle3_gguf.graph.builder import GraphBuilder
from eagle3_gguf.graph.context import GraphContext
from eagle3_gguf.graph.layers import Layers, Queries
from eagle3_gguf.graph.model import GraphModel
from eagle3_gguf.graph.runner import Recipe
from eagle3_gguf.llama.batch import Rows
from eagle3_gguf.llama.context import Context

_ROWS = "block"


def _rows_of(node: GraphBuilder, matrix: int, columns: int, first: int, count: int) -> int:
    return node("view_2d", matrix, columns, count, 4 * columns, 4 * columns * first)


class BlockGraphContext(GraphContext):
    """Does the work of `BlockContext`. A row's state is its confidence, if the drafter has that head.

    In the graph, the first rows of all blocks come before their second rows, so that each step of the Markov
    head reads one stretch of logits.
    """

    def __init__(
        self, model: GraphModel, target: Context, *, cells: int, lanes: int = 1, batch_size: int = 64,
        threads: int = 1,
    ) -> None:  # fmt: skip
        check_block_pair(target.model.header, model.header)
        self.facts = BlockFacts.read(model.header)
        self.feature_width = len(self.facts.taps) * model.settings.width
        self._embedding_scale = model.header.get("dflash.embedding_scale") or 1.0
        self._value_scale = model.header.get("dflash.attention.value_scale") or 1.0
        super().__init__(
            model, target, cells=cells, lanes=lanes, batch_size=batch_size, threads=threads,
            state_width=int(self.facts.has_confidence_head),
        )  # fmt: skip

    def _allocate(self, stack: ExitStack) -> None:
        """Gives the graph each head row's token, which the Markov head reads after picking that row."""
        tokens = np.array(self._head_tokens, np.int32)
        specs = {"d2t": (TensorType.I32, (len(tokens), 1))}
        self._d2t = self.model.hardware.allocate(specs, stack).tensors["d2t"]
        if not self.model.dry:
            call("backend_tensor_set", self._d2t, tokens.ctypes.data, 0, tokens.nbytes)

    def _largest_graphs(self, outputs: int) -> list[Recipe]:
        sizes = range(self.facts.first_draft_row + 1, self.facts.block_size + 1)
        # The blocks that fill a batch best have the most inputs, and the longest have the most nodes.
        fullest = max(sizes, key=lambda rows: min(self.batch_size // rows, self.lanes) * rows)
        most = self.batch_size if not self.model.dry else outputs
        blocks = [
            (min(max(most // rows, 1), self.lanes), rows, self._cells.count) for rows in {fullest, sizes[-1]}
        ]
        return [(self._write_injection, (self.batch_size,)), *((self._write_blocks, each) for each in blocks)]

    def _write_injection(self, node: GraphBuilder, rows: int) -> None:
        layers, features = self._layers(node), node.input("features", np.float32, rows, self.feature_width)
        fused = layers.norm("enc.output_norm", layers.linear("fc", features))
        for layer in range(len(layers.settings.windows)):
            layers.store(layer, fused, Queries(_ROWS, rows))

    def _write_blocks(self, node: GraphBuilder, blocks: int, rows: int, span: int) -> None:
        layers, queries, width = self._layers(node), Queries(_ROWS, blocks * rows), self.model.settings.width
        x = node.input("embedded", np.float32, queries.count, width)
        for layer in range(len(layers.settings.windows)):
            normed = layers.norm(f"blk.{layer}.attn_norm", x)
            attended = layers.attend(layer, normed, queries, layers.store(layer, normed, queries), span)
            attended = attended if self._value_scale == 1 else node("scale", attended, self._value_scale)
            x = layers.add_mlp(layer, node("add", attended, x))
        drafts = rows - self.facts.first_draft_row
        x = layers.norm(
            "output_norm", _rows_of(node, x, width, queries.count - drafts * blocks, drafts * blocks)
        )
        logits, confidences = self._write_head(node, x), None
        if self.facts.has_markov_head:
            logits, previous = self._with_markov_head(layers, logits, blocks, drafts)
            if self.facts.has_confidence_head:
                confidences = node("sigmoid", layers.linear("conf_proj", node("concat", x, previous, 0)))
        self._write_outputs(node, logits, confidences, drafts * blocks)

    def _with_markov_head(self, layers: Layers, logits: int, blocks: int, drafts: int) -> tuple[int, int]:
        """Biases each row by the best token of the row before. Also returns those tokens' embeddings."""
        node, biased, embeddings = layers.node, list[int](), list[int]()
        tokens = node.input("anchors", np.int32, blocks)
        for row in range(drafts):
            embeddings.append(node("get_rows", layers.weights["markov_w1.weight"], tokens))
            unbiased = _rows_of(node, logits, len(self._head_tokens), row * blocks, blocks)
            biased.append(node("add", layers.linear("markov_w2", embeddings[-1]), unbiased))
            tokens = node("reshape_2d", node("get_rows", self._d2t, node("argmax", biased[-1])), blocks, 1)

        def stacked(parts: list[int]) -> int:
            return reduce(lambda whole, part: node("concat", whole, part, 1), parts)

        return stacked(biased), stacked(embeddings)

    def inject(self, features: Rows, lanes: Sequence[int], positions: Sequence[int]) -> None:
        """Caches one row of the target's hidden states at each lane and position."""
        if features.shape != (len(lanes), self.feature_width):
            raise ValueError(f"it takes a row of {self.feature_width} features for each lane")
        self._start_pass(lanes)
        rows = Queries(_ROWS, self._runner.padded(len(lanes), self.batch_size))
        inputs = {
            "features": features,
            rows.positions: positions,
            "cells": self._cells.place(lanes, positions),
        }
        self._runner.run((self._write_injection, (rows.count,)), inputs)

    def decode_blocks(self, anchors: Sequence[Anchor], rows: int) -> None:
        """Runs a block after each (lane, position, token). Its outputs stay, but not its cells."""
        first, blocks = self.facts.first_draft_row, len(anchors)
        if not first < rows <= self.facts.block_size or len({lane for lane, _, _ in anchors}) < blocks:
            raise ValueError(f"a block has its own lane, and {first + 1} to {self.facts.block_size} rows")
        lanes = [lane for lane, _, _ in anchors] * rows
        positions = [position + row for row in range(rows) for _, position, _ in anchors]
        tokens = [token for _, _, token in anchors] + [self.facts.mask_token] * (blocks * (rows - 1))
        self._start_pass(lanes, tokens)
        inputs: dict[str, Any] = {
            "embedded": self._embed(tokens) * self._embedding_scale,
            "anchors": tokens[:blocks],
        }
        try:
            inputs["cells"] = self._cells.place(lanes, positions)
            queries = Queries(_ROWS, len(lanes))
            inputs |= self._attention_inputs(queries, lanes, positions, causal=self.facts.is_causal)
            self._runner.run((self._write_blocks, (blocks, rows, self._cells.span)), inputs)
        finally:
            for lane, position, _ in anchors:
                self.truncate(lane, position)
        self._output_rows = {
            block * rows + row: (row - first) * blocks + block
            for block in range(blocks)
            for row in range(first, rows)
        }

    def confidence(self, row: int) -> float:
        """Returns the probability that the row's draft is accepted, if those before it are."""
        return self.states([row]).item()
