"""The context of an EAGLE-3 drafter on our own graph."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from eagle3_gguf.drafters.eagle3.checks import check_eagle3_pair
from eagle3_gguf.drafters.eagle3.cpu_operations import CpuOperations
from eagle3_gguf.graph.builder import GraphBuilder
from eagle3_gguf.graph.context import GraphContext
from eagle3_gguf.graph.layers import Queries
from eagle3_gguf.graph.model import GraphModel
from eagle3_gguf.graph.runner import Recipe
from eagle3_gguf.llama.batch import Batch, Rows
from eagle3_gguf.llama.target_context import TargetContext


def _queries(rows: int, outputs: int) -> tuple[Queries, Queries]:
    """Returns all the rows of a pass, and those with outputs."""
    every = Queries("every", rows)
    return every, every if outputs == rows else Queries("chosen", outputs)


class Eagle3GraphContext(GraphContext):
    """Runs the encoder and the decoder. Only rows with outputs go through the last layer and the head."""

    def __init__(
        self, model: GraphModel, target: TargetContext, *, cells: int, lanes: int = 1, batch_size: int = 64,
        threads: int = 1,
    ) -> None:  # fmt: skip
        check_eagle3_pair(target.model.header, model.header)
        self._on_cpu = CpuOperations(model)
        self.wiring = self._on_cpu.wiring
        self.feature_width = len(self.wiring.taps) * target.model.width
        self._fc_columns = model.header.tensors["fc.weight"].shape[1]
        self._norm_before_residual = bool(model.header.get("eagle3.norm_before_residual"))
        super().__init__(
            model, target, cells=cells, lanes=lanes, batch_size=batch_size, threads=threads,
            state_width=model.settings.width,
        )  # fmt: skip

    def _largest_graphs(self, outputs: int) -> list[Recipe]:
        rows, span = self.batch_size, self._cells.count
        # A pass that leaves one row out has the most inputs.
        decoders = [(self._write_decoder, (rows, each, span)) for each in {outputs, min(outputs, rows - 1)}]
        return [(self._write_encoder, (rows,)), *decoders]

    def _write_encoder(self, node: GraphBuilder, rows: int) -> None:
        layers, features = self._layers(node), node.input("features", np.float32, rows, self._fc_columns)
        node.output(
            "fused", layers.linear("fc", layers.norm("enc.output_norm", features)), rows, self.state_width
        )

    def _write_decoder(self, node: GraphBuilder, rows: int, outputs: int, span: int) -> None:
        layers, count = self._layers(node), len(self.model.settings.windows)
        queries, chosen = _queries(rows, outputs)
        x = node.input("states", np.float32, rows, self.state_width)
        for layer in range(count):
            if f"blk.{layer}.attn_norm_2.weight" in self.model.weights:
                embedded = node.input("embedded", np.float32, rows, self.state_width)
                state = layers.norm(f"blk.{layer}.attn_norm_2", x)
                normed = node("concat", layers.norm(f"blk.{layer}.attn_norm", embedded), state, 0)
                x = state if self._norm_before_residual else x
            else:
                normed = layers.norm(f"blk.{layer}.attn_norm", x)
            caches = layers.store(layer, normed, queries)
            if layer == count - 1 and chosen is not queries:
                if not outputs:
                    return
                queries, indices = chosen, node.input("chosen", np.int32, outputs)
                normed, x = node("get_rows", normed, indices), node("get_rows", x, indices)
            x = layers.add_mlp(layer, node("add", layers.attend(layer, normed, queries, caches, span), x))
        self._write_outputs(node, self._write_head(node, layers.norm("output_norm", x)), x, outputs)

    def encode(self, features: Rows) -> Rows:
        """Fuses the target's hidden states into the drafter's input states."""
        if features.shape[1:] != (self.feature_width,):
            raise ValueError(f"the encoder takes rows of {self.feature_width} features")
        self._start_pass(range(len(features)))
        features, rows = self._on_cpu.before_fc(features), self._runner.padded(len(features), self.batch_size)
        if padding := self._fc_columns - self.feature_width:  # fc has columns for a multiple of three taps.
            features = np.hstack([features, np.zeros((len(features), padding), np.float32)])
        self._runner.run((self._write_encoder, (rows,)), {"features": features})
        return self._on_cpu.after_fc(self._runner.output("fused")[: len(features)].copy())

    def decode(self, batch: Batch, states: Rows) -> None:
        """Runs one pass over tokens and their states. Each token is in one lane."""
        if states.shape != (len(batch), self.state_width):
            raise ValueError(f"the decoder takes a state of width {self.state_width} with each token")
        lanes, positions = [lane for (lane,) in batch.lanes], batch.positions
        self._start_pass(lanes, batch.tokens)
        wanted = [row for row, has_output in enumerate(batch.outputs) if has_output]
        rows, outputs = (self._runner.padded(count, self.batch_size) for count in (len(batch), len(wanted)))
        every, chosen = _queries(rows, outputs)
        inputs: dict[str, Any] = {"cells": self._cells.place(lanes, positions), every.positions: positions}
        inputs |= {"states": states, "embedded": self._embed(batch.tokens), "chosen": wanted}
        attends = chosen is every or len(self.model.settings.windows) > 1
        if attends:
            inputs |= self._attention_inputs(every, lanes, positions, causal=True)
        if wanted and chosen is not every:
            theirs = [lanes[row] for row in wanted], [positions[row] for row in wanted]
            inputs |= self._attention_inputs(chosen, *theirs, causal=True)
        span = self._cells.span if attends or wanted else 0
        self._runner.run((self._write_decoder, (rows, outputs, span)), inputs)
        self._output_rows = {row: row if chosen is every else index for index, row in enumerate(wanted)}

    def states(self, rows: Sequence[int]) -> Rows:
        """Returns the output states of some rows, which are the inputs of the next depth."""
        return self._on_cpu.between_depths(super().states(rows))
