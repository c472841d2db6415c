"""Writes the parts of a transformer layer into a graph. A part is applied if the drafter has its tensor."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
from gguf import GGMLQuantizationType as TensorType

from eagle3_gguf.ggml.bindings import call
from eagle3_gguf.graph.builder import GraphBuilder
from eagle3_gguf.graph.hardware import Allocation
from eagle3_gguf.graph.model import GraphModel
from eagle3_gguf.graph.settings import ROPE_DIVISORS, LayerSettings

# These are values of ggml's enumerations.
_GATED_UNITS = {"relu": 0, "gelu_pytorch_tanh": 1, "silu": 2, "gelu": 4, "quick_gelu": 5}
_ROPE_NEIGHBOURS, _ROPE_HALVES, _FLOAT32_SUMS = 0, 2, 10
_HALF_BYTES = 2


def allocate_kv_cache(model: GraphModel, cells: int, stack: ExitStack) -> Allocation:
    """Allocates each layer's keys and values, with a row for each cell."""
    settings = model.settings
    spec = (TensorType.F16, (cells, settings.kv_heads * settings.head_size))
    cache = model.hardware.allocate(
        {f"{x}{layer}": spec for layer in range(len(settings.windows)) for x in "kv"}, stack
    )
    if not model.dry:  # Attention reads masked cells too, so they must hold finite numbers.
        call("backend_buffer_clear", cache.buffer, 0)
    return cache


@dataclass(frozen=True)
class Queries:
    """Some rows of a pass. The graph's inputs with their positions and their masks start with `name`."""

    name: str
    count: int

    @property
    def positions(self) -> str:
        return f"{self.name} positions"

    def mask(self, window: int) -> str:
        return f"{self.name} mask {window}"


@dataclass(frozen=True)
class Layers:
    """A drafter's weights and KV cache, as they take part in one graph."""

    node: GraphBuilder
    settings: LayerSettings
    weights: Mapping[str, int]
    cache: Mapping[str, int]
    flash_attention: bool

    def norm(self, name: str, x: int) -> int:
        if (gains := self.weights.get(f"{name}.weight")) is None:
            return x
        return self.node("mul", self.node("rms_norm", x, self.settings.norm_epsilon), gains)

    def linear(self, name: str, x: int) -> int:
        product = self.node("mul_mat", self.weights[f"{name}.weight"], x)
        bias = self.weights.get(f"{name}.bias")
        return product if bias is None else self.node("add", product, bias)

    def _rotated_heads(self, name: str, x: int, heads: int, rows: Queries) -> int:
        """Returns the queries or the keys of `x`, after their norm and RoPE."""
        node, settings = self.node, self.settings
        split = node("reshape_3d", self.linear(name, x), settings.head_size, heads, rows.count)
        return node(
            "rope_ext", self.norm(f"{name}_norm", split), node.input(rows.positions, np.int32, rows.count),
            self.weights.get(ROPE_DIVISORS), settings.rotated,
            _ROPE_HALVES if settings.rotates_halves else _ROPE_NEIGHBOURS, 0, settings.rope_base,
            1 / settings.rope_factor, 0.0, settings.rope_magnitude, 32.0, 1.0,
        )  # fmt: skip

    def store(self, layer: int, x: int, rows: Queries) -> tuple[int, int]:
        """Writes the keys and values of `x` where the input "cells" says, and returns the caches."""
        node, settings = self.node, self.settings
        cells = node.input("cells", np.int64, rows.count)
        keys = self._rotated_heads(f"blk.{layer}.attn_k", x, settings.kv_heads, rows)
        keys = node("reshape_2d", keys, settings.kv_heads * settings.head_size, rows.count)
        node.compute(keys := node("set_rows", self.cache[f"k{layer}"], keys, cells))
        values = self.linear(f"blk.{layer}.attn_v", x)
        node.compute(values := node("set_rows", self.cache[f"v{layer}"], values, cells))
        return keys, values

    def attend(self, layer: int, x: int, rows: Queries, caches: tuple[int, int], span: int) -> int:
        """Returns the attention of `x` over the first `span` cells, after the output projection."""
        node, settings = self.node, self.settings
        size, head_bytes = settings.head_size, _HALF_BYTES * settings.head_size
        keys, values = (
            node(
                "view_3d", cache, size, settings.kv_heads, span, head_bytes, settings.kv_heads * head_bytes, 0
            )
            for cache in caches
        )
        queries = self._rotated_heads(f"blk.{layer}.attn_q", x, settings.heads, rows)
        queries, keys, values = (node("permute", each, 0, 2, 1, 3) for each in (queries, keys, values))
        mask = node.input(rows.mask(settings.windows[layer]), np.float16, rows.count, span)
        sinks = self.weights.get(f"blk.{layer}.attn_sinks.weight")
        if self.flash_attention:
            mixed = node("flash_attn_ext", queries, keys, values, mask, size**-0.5, 0.0, 0.0)
            call("flash_attn_ext_add_sinks", mixed, sinks)
            call("prec_set_acc", mixed, _FLOAT32_SUMS)
        else:
            call("prec_set_acc", scores := node("mul_mat", keys, queries), _FLOAT32_SUMS)
            call("soft_max_add_sinks", scores := node("soft_max_ext", scores, mask, size**-0.5, 0.0), sinks)
            mixed = node("mul_mat", node("cont", node("permute", values, 1, 0, 2, 3)), scores)
            mixed = node("cont", node("permute", mixed, 0, 2, 1, 3))
        joined = node("reshape_2d", mixed, settings.heads * size, rows.count)
        return self.linear(f"blk.{layer}.attn_output", joined)

    def add_mlp(self, layer: int, x: int) -> int:
        """Returns the residual stream `x` after the layer's MLP."""
        node, normed = self.node, self.norm(f"blk.{layer}.ffn_norm", x)
        gate, up = (self.linear(f"blk.{layer}.ffn_{part}", normed) for part in ("gate", "up"))
        if self.settings.activation == "relu2":
            gated = node("mul", node("sqr", node("relu", gate)), up)
        else:
            gated = node("glu_split", gate, up, _GATED_UNITS[self.settings.activation])
        return node("add", self.linear(f"blk.{layer}.ffn_down", gated), x)
