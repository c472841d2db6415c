"""This module holds the float32 DFlash and DSpark drafters that are made of Qwen3 layers.

It reads the layouts of z-lab, DeepSpec and speculators.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .block import EMBEDDING, HEAD, AttentionRule, BlockReference
from .rope import rope_frequencies, rope_settings, yarn_magnitude

# Any other value of these settings needs arithmetic that is not implemented here.
_PLAIN_SETTINGS = {
    "markov_head_type": "vanilla",
    "hidden_act": "silu",
    "conv_kernel_size": None,
    "final_logit_softcapping": None,
    "input_embedding_scale": 1,
    "output_multiplier": 1,
    "lilicorr_hidden_size": None,
    "attention_k_eq_v": False,
}


def _attention_rule(settings: Mapping[str, Any], layer_type: str) -> AttentionRule:
    window = settings["sliding_window"] if layer_type == "sliding_attention" else None
    if "transformer_layer_config" in settings:
        causal = window is not None and not settings.get("sliding_window_non_causal", True)
        return AttentionRule(window, window_follows_row=False, causal=causal)
    causal = settings.get("is_causal", settings.get("causal", window is not None))
    return AttentionRule(window, window_follows_row=True, causal=causal)


class Qwen3BlockReference(BlockReference):
    """A block drafter made of Qwen3 layers.

    The target's embedding and head are used only where the checkpoint has none of its own.
    """

    def __init__(
        self, config: Mapping[str, Any], tensors: Mapping[str, Tensor], embedding: Tensor, head: Tensor
    ) -> None:
        parts = (config.get("transformer_layer_config") or {}, config, config.get("dflash_config") or {})
        settings = {key: value for part in parts for key, value in part.items() if value is not None}
        for key, plain in _PLAIN_SETTINGS.items():
            if settings.get(key, plain) != plain:
                raise ValueError(f"the reference does not implement {key} = {settings[key]!r}")
        if "transformer_layer_config" in settings:
            taps, anchor_row_drafts = settings["aux_hidden_state_layer_ids"], False
        else:
            taps = [layer + 1 for layer in settings["target_layer_ids"]]  # These ids name layers' outputs.
            anchor_row_drafts = "DSpark" in settings["architectures"][0]
        layer_types = settings.get("layer_types") or ["full_attention"] * settings["num_hidden_layers"]
        super().__init__(
            {EMBEDDING: embedding.detach(), HEAD: head.detach(), **tensors},
            taps=taps,
            block_size=settings["block_size"],
            anchor_row_drafts=settings.get("sample_from_anchor", anchor_row_drafts),
            mask_token=settings["mask_token_id"],
            sights=[_attention_rule(settings, each) for each in layer_types],
            vocabulary=len(embedding),
            eps=settings["rms_norm_eps"],
        )
        self._head_dim = len(tensors["layers.0.self_attn.q_norm.weight"])
        # Qwen3 rotates whole heads, whatever fraction a config has inherited from its target.
        rope = rope_settings(settings) | {"partial_rotary_factor": 1}
        self._frequencies = rope_frequencies(rope, self._head_dim)
        self._magnitude = yarn_magnitude(rope)
        self._rotates_halves: bool = settings.get("rope_is_neox_style", True)  # or else adjacent channels

    def _context(self, features: Tensor) -> Tensor:
        return self._norm("hidden_norm", self._linear("fc", features))

    def _backbone(self, context: Tensor, x: Tensor, positions: Tensor, masks: Sequence[Tensor]) -> Tensor:
        for index, mask in enumerate(masks):
            layer = f"layers.{index}"
            normed = self._norm(f"{layer}.input_layernorm", x)
            x = x + self._attention(f"{layer}.self_attn", context, normed, positions, mask)
            x = x + self._mlp(f"{layer}.mlp", self._norm(f"{layer}.post_attention_layernorm", x))
        return x

    def _confidence_state(self, states: Tensor) -> Tensor:
        return self._norm("norm", states)

    def _attention(self, name: str, context: Tensor, x: Tensor, positions: Tensor, mask: Tensor) -> Tensor:
        # The context joins the rows here, having passed through no layer and no input norm.
        both = torch.cat([context, x])
        q = self._norm(f"{name}.q_norm", self._heads(f"{name}.q_proj", x))
        k = self._norm(f"{name}.k_norm", self._heads(f"{name}.k_proj", both))
        v = self._heads(f"{name}.v_proj", both)
        q, k = self._rotate(q, positions[len(context) :]), self._rotate(k, positions)
        # Consecutive query heads share a KV head.
        k, v = (each.repeat_interleave(len(q) // len(each), dim=0) for each in (k, v))
        scores = q / math.sqrt(self._head_dim) @ k.mT
        mixed = self._attention_weights(name, scores.masked_fill(~mask, -math.inf)) @ v
        return self._linear(f"{name}.o_proj", mixed.transpose(0, 1).flatten(1))

    def _attention_weights(self, name: str, scores: Tensor) -> Tensor:
        """Returns the softmax of the scores. A head's attention sink adds only to the denominator."""
        if (sinks := self._weights.get(f"{name}.attention_sink_bias")) is None:
            return scores.softmax(dim=-1)
        return (scores - scores.logsumexp(dim=-1, keepdim=True).logaddexp(sinks.float()[:, None, None])).exp()

    def _heads(self, name: str, x: Tensor) -> Tensor:
        """Projects `x`, and returns the result as [heads, rows, head_dim]."""
        return self._linear(name, x).reshape(len(x), -1, self._head_dim).transpose(0, 1)

    def _rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        angles = positions[:, None] * self._frequencies
        cos, sin = angles.cos() * self._magnitude, angles.sin() * self._magnitude
        a, b = x.chunk(2, dim=-1) if self._rotates_halves else (x[..., 0::2], x[..., 1::2])
        # Queries and keys come out in the same order, which is all that their products need.
        return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)

    def _mlp(self, name: str, x: Tensor) -> Tensor:
        gate = torch.nn.functional.silu(self._linear(f"{name}.gate_proj", x))
        return self._linear(f"{name}.down_proj", gate * self._linear(f"{name}.up_proj", x))
