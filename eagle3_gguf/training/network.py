"""This module holds the EAGLE-3 layer as it is trained: on many texts at once, and several steps deep."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, rms_norm, silu

from eagle3_gguf.training.recipe import Shape


@dataclass(frozen=True)
class Texts:
    """Holds several texts in a row. Row p pairs the target's hidden states at p with the token at p + 1."""

    features: Tensor
    embeddings: Tensor
    positions: Tensor
    lengths: Sequence[int]


@dataclass(frozen=True)
class Drafts:
    """The state, after one step, of the drafts that start at some rows."""

    rows: Tensor  # in ascending order
    states: Tensor
    # These are the keys and values of each draft's steps after the first, as [draft, head, step, channel].
    # Those of the first step belong to the texts.
    keys: Tensor
    values: Tensor

    @property
    def depth(self) -> int:
        return self.keys.shape[2]

    def only(self, kept: Tensor) -> "Drafts":
        return Drafts(self.rows[kept], self.states[kept], self.keys[kept], self.values[kept])


class Network(nn.Module):
    """The trained weights of an EAGLE-3 layer. The embedding and the head are frozen, and are in `Tables`."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        width, queries, keys = shape.width, shape.heads * shape.head_size, shape.kv_heads * shape.head_size

        def matrix(rows: int, columns: int) -> nn.Parameter:
            return nn.Parameter(torch.randn(rows, columns) / columns**0.5)

        self.fc = matrix(width, shape.feature_width)
        self.q_proj, self.k_proj, self.v_proj = (matrix(rows, 2 * width) for rows in (queries, keys, keys))
        self.o_proj = matrix(width, queries)
        self.gate_proj, self.up_proj = matrix(shape.mlp_width, width), matrix(shape.mlp_width, width)
        self.down_proj = matrix(width, shape.mlp_width)
        self.input_layernorm, self.hidden_norm, self.post_attention_layernorm, self.norm = (
            nn.Parameter(torch.ones(width)) for _ in range(4)
        )
        # These gains bring every channel of the hidden states to one scale. They are measured, not trained.
        self.input_norm: Tensor | None
        self.register_buffer("input_norm", torch.ones(shape.feature_width) if shape.norm_before_fc else None)

    def normed(self, x: Tensor, gains: Tensor | None = None) -> Tensor:
        return rms_norm(x, x.shape[-1:], gains, self.shape.norm_epsilon)

    def scaled(self, features: Tensor) -> Tensor:
        """Returns the input of fc: the features, normalised if the network has an input norm."""
        return features if self.input_norm is None else self.normed(features, self.input_norm)

    def outputs(self, drafts: Drafts) -> Tensor:
        """Returns the input of the head: the drafts' states after the final norm."""
        return self.normed(drafts.states, self.norm)


class Unrolling:
    """A network's forward pass over some texts.

    Each draft attends to its text up to the row where it starts, and then to its own steps.
    """

    def __init__(self, network: Network, texts: Texts) -> None:
        self._network, self._texts, shape = network, texts, network.shape
        pairs = torch.arange(0, shape.head_size, 2, device=texts.positions.device)
        angles = texts.positions[:, None, None] * shape.rope_base ** (-pairs / shape.head_size)
        self._cos, self._sin = angles.cos(), angles.sin()
        self._ends = torch.tensor(texts.lengths, device=pairs.device).cumsum(0)

        # A token adds the same to a query, key or value at every depth, so that half is computed once.
        halves = torch.cat([network.q_proj, network.k_proj, network.v_proj]).split(shape.width, dim=1)
        self._from_tokens = linear(network.normed(texts.embeddings), halves[0] * network.input_layernorm)
        self._state_weights = halves[1]
        self._fused = linear(texts.features, network.fc)
        self._queries, keys, values = self._project(self._fused, slice(None))
        self._keys, self._values = (
            each.transpose(0, 1).split(list(texts.lengths), dim=1) for each in (keys, values)
        )

    def first(self, rows: Tensor) -> Drafts:
        """Returns the first step of the drafts that start at `rows`."""
        queries = self._queries[rows]
        nothing = queries.new_zeros(len(rows), queries.shape[1], 0, queries.shape[2])
        return self._finish(Drafts(rows, self._fused[rows], nothing, nothing), queries)

    def deeper(self, drafts: Drafts) -> Drafts:
        """Returns the next step, as if each draft had been right. None may run past its text."""
        queries, key, value = self._project(drafts.states, drafts.rows + drafts.depth + 1)
        keys, values = (
            torch.cat([earlier, new[:, :, None]], dim=2)
            for earlier, new in ((drafts.keys, key), (drafts.values, value))
        )
        return self._finish(Drafts(drafts.rows, drafts.states, keys, values), queries)

    def _project(self, states: Tensor, rows: Tensor | slice) -> tuple[Tensor, Tensor, Tensor]:
        network, shape = self._network, self._network.shape
        both = self._from_tokens[rows] + linear(
            network.normed(states, network.hidden_norm), self._state_weights
        )
        queries, keys, values = both.unflatten(1, (-1, shape.head_size)).split(
            [shape.heads, shape.kv_heads, shape.kv_heads], dim=1
        )
        queries, keys = self._rotate(queries, rows) * shape.head_size**-0.5, self._rotate(keys, rows)
        if (group := shape.heads // shape.kv_heads) > 1:
            keys, values = keys.repeat_interleave(group, dim=1), values.repeat_interleave(group, dim=1)
        return queries, keys, values

    def _rotate(self, x: Tensor, rows: Tensor | slice) -> Tensor:
        (a, b), cos, sin = x.chunk(2, dim=-1), self._cos[rows], self._sin[rows]
        return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)

    def _finish(self, drafts: Drafts, queries: Tensor) -> Drafts:
        network, x = self._network, drafts.states
        if network.shape.norm_before_residual:
            x = network.normed(x, network.hidden_norm)
        x = x + linear(self._attend(drafts, queries).flatten(1), network.o_proj)
        y = network.normed(x, network.post_attention_layernorm)
        x = x + linear(silu(linear(y, network.gate_proj)) * linear(y, network.up_proj), network.down_proj)
        return Drafts(drafts.rows, x, drafts.keys, drafts.values)

    def _attend(self, drafts: Drafts, queries: Tensor) -> Tensor:
        """Computes attention one text at a time. No product gets an empty tensor, which MPS refuses."""
        texts = torch.bucketize(drafts.rows, self._ends, right=True)
        counts = torch.bincount(texts, minlength=len(self._ends)).tolist()
        by_draft = (queries, drafts.keys, drafts.values, self._texts.positions[drafts.rows, None])
        mixed = []
        for keys, values, *parts in zip(
            self._keys, self._values, *(each.split(counts) for each in by_draft), strict=True
        ):
            if not len(parts[0]):
                continue
            text_queries, own_keys, own_values, positions = (each.transpose(0, 1) for each in parts)
            length = keys.shape[1]
            is_future = torch.arange(length, device=keys.device) > positions.T
            scores = torch.baddbmm(torch.where(is_future, -torch.inf, 0.0), text_queries, keys.mT)
            if not drafts.depth:
                mixed.append(scores.softmax(-1) @ values)
                continue
            weights = torch.cat([scores, (text_queries[:, :, None] * own_keys).sum(-1)], dim=-1).softmax(-1)
            on_text, on_own = weights.split([length, drafts.depth], dim=-1)
            mixed.append(on_text @ values + (on_own[..., None] * own_values).sum(2))
        return torch.cat(mixed, dim=1).transpose(0, 1)
