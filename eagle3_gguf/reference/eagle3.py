"""This module is a float32 EAGLE-3 drafter that runs the original Hugging Face checkpoint.

It follows the model's definition and shares no code with the converter or with llama.cpp, so agreeing with
it is evidence. Keep it that way: import only the standard library, torch, safetensors and this package.
"""

import json
import math
import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

from .rope import rope_frequencies, rope_settings, yarn_magnitude

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    **dict.fromkeys(("silu", "swish"), functional.silu),
    **dict.fromkeys(
        ("gelu_pytorch_tanh", "gelu_new", "gelu_fast"), partial(functional.gelu, approximate="tanh")
    ),
    "gelu": functional.gelu,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x).square(),
}


class Eagle3Reference:
    """An EAGLE-3 drafter, loaded from a folder that holds config.json and model.safetensors.

    The target's embedding and head are used only where the checkpoint has none of its own.
    """

    def __init__(
        self,
        checkpoint: str | os.PathLike[str],
        *,
        target_embedding: Tensor | None = None,
        target_head: Tensor | None = None,
    ) -> None:
        folder = Path(checkpoint)
        config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
        layer = config.get("transformer_layer_config") or config
        self._head_dim: int = layer.get("head_dim") or layer["hidden_size"] // layer["num_attention_heads"]
        self._frequencies = rope_frequencies(rope := rope_settings(layer), self._head_dim)
        self._magnitude = yarn_magnitude(rope)
        self._activation = _ACTIVATIONS[layer.get("hidden_act") or layer.get("hidden_activation") or "silu"]
        self._eps: float = layer.get("rms_norm_eps", 1e-6)
        self._vocab_size: int = layer["vocab_size"]
        flags = config | (config.get("eagle_config") or {})
        self._norm_before_residual = bool(flags.get("norm_before_residual"))
        self._norm_output = bool(flags.get("norm_output"))

        tensors = load_file(folder / "model.safetensors")
        if layer.get("tie_word_embeddings") and "embed_tokens.weight" in tensors:
            tensors.setdefault("lm_head.weight", tensors["embed_tokens.weight"])
        for name, borrowed in (("embed_tokens.weight", target_embedding), ("lm_head.weight", target_head)):
            if name not in tensors:
                if borrowed is None:
                    raise ValueError(f"{folder} has no {name}, and the target's was not given")
                tensors[name] = borrowed.detach()
        # d2t holds offsets, not ids.
        self._target_ids = torch.arange(len(tensors["lm_head.weight"])) + tensors.get("d2t", 0)
        self._weights = {
            name.replace("midlayer.", "layers.0."): each.float() for name, each in tensors.items()
        }
        count = sum(name.endswith(".q_proj.weight") for name in tensors)
        slides = [kind == "sliding_attention" for kind in layer.get("layer_types") or ()]
        if not slides and count > 1 and layer.get("use_sliding_window", True):
            slides = [index >= (layer.get("max_window_layers") or 0) for index in range(count)]
        elif len(slides) != count:
            slides = [any(slides) if slides else layer.get("use_sliding_window", True)] * count
        self._windows: list[int | None] = [layer.get("sliding_window") if each else None for each in slides]

    def fuse(self, features: Tensor) -> Tensor:
        """Projects the taps' hidden states, [n, taps*target_hidden], to the drafter's width, [n, hidden]."""
        features = features.float()
        if "input_norm.weight" in self._weights:
            features = self._norm("input_norm", features)
        if taps := sum(name.startswith("fc_norm.") for name in self._weights):
            parts = enumerate(features.chunk(taps, dim=-1))
            features = torch.cat([self._norm(f"fc_norm.{index}", part) for index, part in parts], dim=-1)
        return self._linear("fc", features)

    def rollout(self, tokens: Sequence[int], features: Tensor, path: Sequence[int] = ()) -> Tensor:
        """Returns logits over the target's vocabulary, as [len(path)+1, vocab_size].

        `tokens` holds n+1 ids, and `features` the target's hidden states at positions 0..n-1. Row 0 predicts
        the token after tokens[-1], and row i+1 the token after path[i]. Tokens that the head lacks get -inf.
        """
        n = len(features)
        if n == 0 or len(tokens) != n + 1:
            raise ValueError(f"need n >= 1 feature rows and n+1 tokens, got {n} and {len(tokens)}")
        # Position p pairs token p+1 with the features of p, so the first token is never embedded.
        embeddings = self._weights["embed_tokens.weight"][[*tokens[1:], *path]]
        states, outputs = self.fuse(features), []
        for _ in range(len(path) + 1):
            # The target has not seen drafted tokens, so the last output stands in for their
            # features. It goes back in without fc, and unless norm_output, without the final norm.
            output = states
            for index, window in enumerate(self._windows):
                output = self._layer(f"layers.{index}", embeddings[: len(states)], output, window)
            output = output[-1:]
            outputs.append(self._norm("norm", output))
            states = torch.cat([states, outputs[-1] if self._norm_output else output])
        logits = torch.full((len(path) + 1, self._vocab_size), -math.inf, dtype=torch.float32)
        logits[:, self._target_ids] = self._linear("lm_head", torch.cat(outputs))
        return logits

    def _layer(self, layer: str, embeddings: Tensor, x: Tensor, window: int | None) -> Tensor:
        if self._weights[f"{layer}.self_attn.q_proj.weight"].shape[1] == x.shape[1]:
            inputs = self._norm(f"{layer}.input_layernorm", x)  # A later layer may be an ordinary one.
        else:
            normed = self._norm(f"{layer}.hidden_norm", x)
            inputs = torch.cat([self._norm(f"{layer}.input_layernorm", embeddings), normed], dim=-1)
            # Only the state is on the residual stream; the embedding gets in through attention alone.
            x = normed if self._norm_before_residual else x
        x = x + self._attention(f"{layer}.self_attn", inputs, window)
        y = self._norm(f"{layer}.post_attention_layernorm", x)
        gate = self._activation(self._linear(f"{layer}.mlp.gate_proj", y))
        return x + self._linear(f"{layer}.mlp.down_proj", gate * self._linear(f"{layer}.mlp.up_proj", y))

    def _attention(self, name: str, x: Tensor, window: int | None) -> Tensor:
        n = len(x)
        q, k, v = (  # each [heads, n, head_dim]
            self._linear(f"{name}.{part}_proj", x).reshape(n, -1, self._head_dim).transpose(0, 1)
            for part in "qkv"
        )
        if f"{name}.q_norm.weight" in self._weights:
            q, k = self._norm(f"{name}.q_norm", q), self._norm(f"{name}.k_norm", k)
        # Consecutive query heads share a KV head.
        k, v = (t.repeat_interleave(len(q) // len(t), dim=0) for t in (k, v))
        scores = self._rotate(q) @ self._rotate(k).mT / math.sqrt(self._head_dim)
        distances = torch.arange(n)[:, None] - torch.arange(n)
        masked = (distances < 0) | (distances >= (window or n))
        mixed = scores.masked_fill(masked, -math.inf).softmax(dim=-1) @ v
        return self._linear(f"{name}.o_proj", mixed.transpose(0, 1).reshape(n, -1))

    def _rotate(self, x: Tensor) -> Tensor:
        angles = torch.arange(x.shape[1])[:, None] * self._frequencies
        cos, sin = angles.cos() * self._magnitude, angles.sin() * self._magnitude
        # Hugging Face pairs dimension i with i + pairs, not with its neighbour.
        pairs = len(self._frequencies)
        a, b, unrotated = x[..., :pairs], x[..., pairs : 2 * pairs], x[..., 2 * pairs :]
        return torch.cat([a * cos - b * sin, b * cos + a * sin, unrotated], dim=-1)

    def _norm(self, name: str, x: Tensor) -> Tensor:
        rms = torch.sqrt(x.square().mean(dim=-1, keepdim=True) + self._eps)
        return x / rms * self._weights[f"{name}.weight"]

    def _linear(self, name: str, x: Tensor) -> Tensor:
        return x @ self._weights[f"{name}.weight"].T + self._weights.get(f"{name}.bias", 0)
