"""This module holds the float32 DSpark drafters of DeepSeek-V4 and V4.1.

They are read from the `mtp.*` tensors of the model's own checkpoint. DeepSeek's kernels also round
activations to FP8, which is left out here, and the stored key-value vectors, which is an option.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .block import (
    CONFIDENCE_HEAD,
    EMBEDDING,
    HEAD,
    MARKOV_EMBEDDING,
    MARKOV_HEAD,
    AttentionRule,
    BlockReference,
)
from .number_formats import decode_fp8, decode_mxfp4, rounded_to_fp8

V4, V41 = "DeepseekV4ForCausalLM", "DeepseekV41ForCausalLM"
_FP8_GROUP = 64  # This many channels of a stored vector have one scale.

# This maps the names of the last stage's heads to those that `BlockReference` reads.
_HEAD_NAMES = {
    **{name: name for name in ("norm.weight", MARKOV_EMBEDDING, MARKOV_HEAD, CONFIDENCE_HEAD)},
    "markov_head.embed.weight": MARKOV_EMBEDDING,
    "markov_head.head.weight": MARKOV_HEAD,
}


class DeepseekBlockReference(BlockReference):
    """A block drafter made of DeepSeek layers.

    A row's state is several residual streams, [copies, width], which each sublayer reads, writes and mixes.
    """

    def __init__(
        self, config: Mapping[str, Any], tensors: Mapping[str, Tensor], embedding: Tensor, head: Tensor, *,
        fp8_cache: bool = False,
    ) -> None:  # fmt: skip
        self._fp8_cache = fp8_cache
        settings = {**config, **config.get("text_config", {})}
        if settings["scoring_func"] != "sqrtsoftplus":
            raise ValueError(f"the reference does not implement {settings['scoring_func']!r} scores")
        is_v4 = V4 in config["architectures"]
        # V4's num_nextn_predict_layers says 1 where there are three.
        stages = sum(name.endswith(".attn_norm.weight") for name in tensors if name.startswith("mtp."))
        self._last_stage = last = f"mtp.{stages - 1}"
        heads = {
            new: tensors[f"{last}.{old}"] for old, new in _HEAD_NAMES.items() if f"{last}.{old}" in tensors
        }
        super().__init__(
            {EMBEDDING: embedding.detach(), HEAD: head.detach(), **tensors, **heads},
            # V4 names the layers whose outputs it reads, and V4.1 those whose inputs it reads.
            taps=[layer + 1 if is_v4 else layer for layer in settings["dspark_target_layer_ids"]],
            block_size=settings["dspark_block_size"],
            anchor_row_drafts=True,
            mask_token=settings["dspark_noise_token_id"],
            sights=[AttentionRule(settings["sliding_window"])] * stages,
            vocabulary=len(embedding),
            eps=settings["rms_norm_eps"],
        )
        self._reads_lag = not is_v4  # whether a sublayer mixes its input by the previous one's weights
        self._learned_collapse = is_v4
        self._norms_query_heads = is_v4
        self._copies: int = settings["hc_mult"]
        self._stream_eps: float = settings["hc_eps"]
        self._sinkhorn_iterations: int = settings["hc_sinkhorn_iters"]
        self._head_dim: int = settings["head_dim"]
        self._groups: int = settings["o_groups"]
        # rope_scaling and compress_rope_theta are for layers that compress their context, and no stage does.
        self._rope_dim: int = settings["qk_rope_head_dim"]
        self._rope_theta: float = settings["rope_theta"]
        self._experts_used: int = settings.get("dspark_num_experts_per_tok", settings["num_experts_per_tok"])
        self._norms_shares: bool = settings["norm_topk_prob"]  # whether the experts' gates sum to 1
        self._route_scale: float = settings["routed_scaling_factor"]
        self._limit: float = settings["swiglu_limit"] or math.inf
        self._fp8_block: int = settings["quantization_config"]["weight_block_size"][0]

    def _context(self, features: Tensor) -> Tensor:
        return self._norm("mtp.0.main_norm", self._linear("mtp.0.main_proj", features))

    def _backbone(self, context: Tensor, x: Tensor, positions: Tensor, masks: Sequence[Tensor]) -> Tensor:
        streams = x[:, None].expand(-1, self._copies, -1)
        last_read = torch.eye(self._copies)[0].expand(len(x), -1)
        for stage, mask in enumerate(masks):
            for kind in ("attn", "ffn"):
                name = f"mtp.{stage}.{kind}"
                read, write, combine = self._stream_weights(f"mtp.{stage}.hc_{kind}", streams)
                x = self._norm(f"{name}_norm", self._read(last_read if self._reads_lag else read, streams))
                if kind == "attn":
                    y = self._attention(name, context, x, positions, mask)
                else:
                    y = self._routed_experts(name, x) + self._shared_expert(name, x)
                streams = write[:, :, None] * y[:, None] + combine.mT @ streams
                last_read = read
        return self._read(self._collapse_weights(streams) if self._learned_collapse else last_read, streams)

    def _confidence_state(self, states: Tensor) -> Tensor:
        return states

    def _read(self, weights: Tensor, streams: Tensor) -> Tensor:
        return (weights[:, :, None] * streams).sum(dim=1)

    def _stream_logits(self, name: str, streams: Tensor, sizes: list[int]) -> Sequence[Tensor]:
        """Projects all the streams together, and splits the result into parts that each have a scale."""
        projected = self._unit_rms(streams.flatten(1)) @ self._weight(f"{name}_fn").T
        scales = self._weight(f"{name}_scale").repeat_interleave(torch.tensor(sizes))
        return torch.split(projected * scales + self._weight(f"{name}_base"), sizes, dim=-1)

    def _stream_weights(self, name: str, streams: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        copies = self._copies
        read, write, combine = self._stream_logits(name, streams, [copies, copies, copies**2])
        combine = self._sinkhorn(combine.reshape(-1, copies, copies))
        return read.sigmoid() + self._stream_eps, 2 * write.sigmoid(), combine

    def _sinkhorn(self, logits: Tensor) -> Tensor:
        """Makes each row's matrix nearly doubly stochastic. The shape is [rows, from stream, to stream]."""
        matrix = logits.softmax(dim=-1) + self._stream_eps
        # The softmax stands for the first iteration's normalisation of rows.
        for axis in ([-1, -2] * self._sinkhorn_iterations)[1:]:
            matrix = matrix / (matrix.sum(dim=axis, keepdim=True) + self._stream_eps)
        return matrix

    def _collapse_weights(self, streams: Tensor) -> Tensor:
        (logits,) = self._stream_logits(f"{self._last_stage}.hc_head", streams, [self._copies])
        return logits.sigmoid() + self._stream_eps

    def _attention(self, name: str, context: Tensor, x: Tensor, positions: Tensor, mask: Tensor) -> Tensor:
        own_positions = positions[len(context) :]
        queries = self._rotate(self._queries(name, x), own_positions)
        # One vector for each position is both key and value, for all heads.
        stored = self._norm(f"{name}.kv_norm", self._linear(f"{name}.wkv", torch.cat([context, x])))
        stored = self._as_stored(self._rotate(stored, positions))
        scores = (queries @ stored.T / math.sqrt(self._head_dim)).masked_fill(~mask, -math.inf)
        mixed = self._rotate_back(self._softmax_with_sinks(name, scores) @ stored, own_positions)
        return self._linear(f"{name}.wo_b", self._project_groups(name, mixed.transpose(0, 1).flatten(1)))

    def _as_stored(self, vectors: Tensor) -> Tensor:
        """With an FP8 cache, rounds the channels that RoPE leaves alone. That includes the block's rows."""
        if not self._fp8_cache:
            return vectors
        unrotated, rotated = vectors[:, : -self._rope_dim], vectors[:, -self._rope_dim :]
        return torch.cat([*map(rounded_to_fp8, unrotated.split(_FP8_GROUP, dim=-1)), rotated], dim=-1)

    def _queries(self, name: str, x: Tensor) -> Tensor:
        """Returns the queries as [heads, rows, head_dim]."""
        latent = self._norm(f"{name}.q_norm", self._linear(f"{name}.wq_a", x))
        queries = self._linear(f"{name}.wq_b", latent).reshape(len(x), -1, self._head_dim).transpose(0, 1)
        return self._unit_rms(queries) if self._norms_query_heads else queries

    def _rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        """Applies RoPE to the trailing channels, in adjacent pairs."""
        exponents = torch.arange(0, self._rope_dim, 2) / self._rope_dim
        angles = positions[:, None] / torch.pow(self._rope_theta, exponents)
        cos, sin = angles.cos(), angles.sin()
        unrotated, rotating = x[..., : -self._rope_dim], x[..., -self._rope_dim :]
        a, b = rotating[..., 0::2], rotating[..., 1::2]
        rotated = torch.stack([a * cos - b * sin, b * cos + a * sin], dim=-1)
        return torch.cat([unrotated, rotated.flatten(-2)], dim=-1)

    def _rotate_back(self, x: Tensor, positions: Tensor) -> Tensor:
        return self._rotate(x, -positions)

    def _softmax_with_sinks(self, name: str, scores: Tensor) -> Tensor:
        sinks = self._weight(f"{name}.attn_sink")[:, None, None].expand(-1, scores.shape[1], 1)
        return torch.cat([scores, sinks], dim=-1).softmax(dim=-1)[..., :-1]

    def _project_groups(self, name: str, x: Tensor) -> Tensor:
        matrices = self._weight(f"{name}.wo_a.weight").chunk(self._groups)
        groups = zip(x.chunk(self._groups, dim=-1), matrices, strict=True)
        return torch.cat([group @ matrix.T for group, matrix in groups], dim=-1)

    def _routed_experts(self, name: str, x: Tensor) -> Tensor:
        scores = self._expert_scores(name, x)
        chosen = self._choose_experts(name, scores)
        gates = torch.zeros_like(scores).scatter(1, chosen, self._expert_gates(scores, chosen))
        total = torch.zeros_like(x)
        for expert in chosen.unique().tolist():
            total = total + gates[:, expert, None] * self._expert(f"{name}.experts.{expert}", x)
        return total

    def _expert_scores(self, name: str, x: Tensor) -> Tensor:
        # This is not a plain linear layer: the gate's bias plays no part in the scores.
        return torch.nn.functional.softplus(x @ self._weight(f"{name}.gate.weight").T).sqrt()

    def _choose_experts(self, name: str, scores: Tensor) -> Tensor:
        return (scores + self._weight(f"{name}.gate.bias")).topk(self._experts_used).indices

    def _expert_gates(self, scores: Tensor, chosen: Tensor) -> Tensor:
        gates = scores.gather(1, chosen)
        return self._route_scale * (gates / gates.sum(dim=1, keepdim=True) if self._norms_shares else gates)

    def _shared_expert(self, name: str, x: Tensor) -> Tensor:
        return self._expert(f"{name}.shared_experts", x)

    def _expert(self, name: str, x: Tensor) -> Tensor:
        gate, up = self._linear(f"{name}.w1", x), self._linear(f"{name}.w3", x)
        return self._linear(f"{name}.w2", self._swiglu(gate, up))

    def _swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        return torch.nn.functional.silu(gate.clamp(max=self._limit)) * up.clamp(-self._limit, self._limit)

    def _weight(self, name: str) -> Tensor:
        # Weights are decoded at each use, since a real checkpoint's experts would not fit in memory as
        # float32.
        stored, scales = self._weights[name], self._weights.get(name.removesuffix("weight") + "scale")
        if scales is None:
            return stored.float()
        if stored.dtype == torch.int8:
            return decode_mxfp4(stored, scales)
        return decode_fp8(stored, scales, self._fp8_block)
