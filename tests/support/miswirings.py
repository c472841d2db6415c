"""Plants named faults in the block references.

A comparison that passes with a fault in place does not check that part.
`MISWIRINGS[name].apply(monkeypatch, reference)` plants one in a loaded reference.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch.nn.functional import silu

from eagle3_gguf.reference import deepseek_block
from eagle3_gguf.reference.number_formats import decode_mxfp4

# These name the kinds of checkpoint from tiny_blocks. "sliding" is dflash with a window, and "speculators" is
# dspark in that layout.
SLIDING, SPECULATORS, V4, V41 = ("sliding",), ("speculators",), ("v4",), ("v4.1",)
QWEN3_DSPARK = ("dspark", *SPECULATORS)
QWEN3 = ("dflash", *SLIDING, *QWEN3_DSPARK)
DEEPSEEK = V4 + V41
DSPARK = QWEN3_DSPARK + DEEPSEEK
WINDOWED = SLIDING + DEEPSEEK
ALL = QWEN3 + DEEPSEEK


class Miswiring(NamedTuple):
    """A fault, and the kinds of checkpoint that it can be planted in."""

    backbones: tuple[str, ...]
    apply: Callable


def changed(attribute, change):
    def apply(monkeypatch, reference):
        monkeypatch.setattr(reference, attribute, change(getattr(reference, attribute)))

    return apply


def set_to(attribute, value):
    return changed(attribute, lambda _: value)


def wrapped(method, wrapper):
    """Returns a fault that wraps a method. The wrapper gets the right method, then its arguments."""
    return changed(method, lambda right: lambda *arguments: wrapper(right, *arguments))


def rewritten(method, body):
    """Returns a fault that replaces a method. The body gets the reference, then the method's arguments."""

    def apply(monkeypatch, reference):
        monkeypatch.setattr(reference, method, lambda *arguments: body(reference, *arguments))

    return apply


def without_norm(suffix):
    return wrapped("_norm", lambda right, name, x: x if name.endswith(suffix) else right(name, x))


def weights(suffixes, change):
    return wrapped(
        "_weight", lambda right, name: change(right(name)) if name.endswith(suffixes) else right(name)
    )


def swapped_weights(first, second):
    def other(name):
        return name.replace(first, second) if first in name else name.replace(second, first)

    return changed("_weights", lambda right: {other(name): tensor for name, tensor in right.items()})


def sights(**fields):
    return changed("_sights", lambda right: [replace(sight, **fields) for sight in right])


def window_longer_by(extra):
    def longer(sight):
        return replace(sight, window=sight.window + extra) if sight.window else sight

    return changed("_sights", lambda right: [longer(sight) for sight in right])


def rotation_of_reordered_channels(order):
    """Returns a fault that rotates x[..., order(reference)] and puts the channels back."""

    def apply(monkeypatch, reference):
        right, channels = reference._rotate, order(reference)
        monkeypatch.setattr(
            reference, "_rotate", lambda x, at: right(x[..., channels], at)[..., channels.argsort()]
        )

    return apply


def neighbours_as_halves(reference):
    return torch.arange(reference._head_dim).reshape(-1, 2).T.flatten()


def halves_as_neighbours(reference):
    channels, turning = torch.arange(reference._head_dim), reference._rope_dim
    return torch.cat([channels[:-turning], channels[-turning:].reshape(2, -1).T.flatten()])


def leading_as_trailing(reference):
    return torch.arange(reference._head_dim).roll(-reference._rope_dim)


def block_one_position_late(right, context, x, positions, masks):
    return right(context, x, positions + (torch.arange(len(positions)) >= len(context)), masks)


def taps_in_reverse(monkeypatch, reference):
    def reverse(right, features):
        return right(torch.cat(features.chunk(len(reference.taps), dim=-1)[::-1], dim=-1))

    wrapped("_context", reverse)(monkeypatch, reference)


def context_through_input_norm(monkeypatch, reference):
    def attend(right, name, context, *others):
        return right(name, reference._norm(name.replace("self_attn", "input_layernorm"), context), *others)

    wrapped("_attention", attend)(monkeypatch, reference)


def markov_from_anchor(monkeypatch, reference):
    draft, bias = reference.draft, reference._markov_bias

    def anchored(features, anchor, *others, **options):
        monkeypatch.setattr(reference, "_markov_bias", lambda _: bias(torch.tensor(anchor)))
        return draft(features, anchor, *others, **options)

    monkeypatch.setattr(reference, "draft", anchored)


def confidence_from_own_token(monkeypatch, reference):
    def score(right, states, previous):
        return right(states, reference.head_tokens[reference.head_logits(states, previous).argmax(dim=-1)])

    wrapped("confidence_logits", score)(monkeypatch, reference)


def gate_bias_in_weights(monkeypatch, reference):
    def biased(right, name, x):
        return right(name, x) + reference._weight(f"{name}.gate.bias")

    wrapped("_expert_scores", biased)(monkeypatch, reference)
    monkeypatch.setattr(
        reference, "_choose_experts", lambda _, scores: scores.topk(reference._experts_used).indices
    )


def sigmoid_scores(reference, name, x):
    return (x @ reference._weight(f"{name}.gate.weight").T).sigmoid()


def clamp_after_silu(reference, gate, up):
    return silu(gate).clamp(max=reference._limit) * up.clamp(-reference._limit, reference._limit)


def gate_clamped_below(reference, gate, up):
    return silu(gate.clamp(-reference._limit, reference._limit)) * up.clamp(
        -reference._limit, reference._limit
    )


def write_not_doubled(right, name, streams):
    read, write, combine = right(name, streams)
    return read, write / 2, combine


def swapped_nibbles(monkeypatch, _):
    def decode(weight, scales):
        pairs = weight.view(torch.uint8)
        return decode_mxfp4(pairs << 4 | pairs >> 4, scales)

    monkeypatch.setattr(deepseek_block, "decode_mxfp4", decode)


def swapped_groups(right, name, x):
    return right(name, x.roll(x.shape[-1] // 2, dims=-1))


def collapse_by_mean(monkeypatch, reference):
    monkeypatch.setattr(reference, "_learned_collapse", True)
    monkeypatch.setattr(
        reference, "_collapse_weights", lambda streams: torch.zeros(streams.shape[:2]).softmax(-1)
    )


_TABLE = {
    # The block and what it sees
    "taps in reverse order": (ALL, taps_in_reverse),
    "wrong mask token": (ALL, changed("_mask_token", lambda token: token - 1)),
    "block one position late": (ALL, wrapped("_backbone", block_one_position_late)),
    "drafts from the wrong rows": (ALL, changed("_idle_rows", lambda rows: 1 - rows)),
    "causal block": (ALL, sights(causal=True)),
    "sliding layers not causal": (SLIDING, sights(causal=False)),
    "no window": (WINDOWED, sights(window=None)),
    "window one longer": (WINDOWED, window_longer_by(1)),
    "window one shorter": (WINDOWED, window_longer_by(-1)),
    "window fixed at the anchor": (SLIDING, sights(window_follows_row=False)),
    "window follows each row": (DEEPSEEK, sights(window_follows_row=True)),
    "window in the wrong layers": (SLIDING, changed("_sights", lambda right: right[::-1])),
    # Heads
    "no final norm": (ALL, wrapped("_norm", lambda right, name, x: x if name == "norm" else right(name, x))),
    "no d2t": (SPECULATORS, changed("head_tokens", lambda tokens: torch.arange(len(tokens)))),
    "no Markov bias": (DSPARK, set_to("_markov_bias", lambda previous: 0)),
    "Markov bias from the anchor only": (DSPARK, markov_from_anchor),
    "confidence from the state before the norm": (QWEN3_DSPARK, set_to("_confidence_state", lambda x: x)),
    "confidence from the normed state": (
        DEEPSEEK, rewritten("_confidence_state", lambda reference, x: reference._norm("norm", x))
    ),
    "confidence from the drafted token": (DSPARK, confidence_from_own_token),
    "no confidence bias": (QWEN3_DSPARK, weights("confidence_head.proj.bias", torch.zeros_like)),
    # Qwen3 layers
    "no hidden_norm": (QWEN3, without_norm("hidden_norm")),
    "context through the input norm": (QWEN3, context_through_input_norm),
    "no q norm": (ALL, without_norm("q_norm")),
    "no k norm": (QWEN3, without_norm("k_norm")),
    "RoPE in adjacent pairs": (QWEN3, rotation_of_reordered_channels(neighbours_as_halves)),
    "swapped gate and up": (QWEN3, swapped_weights("gate_proj", "up_proj")),
    # DeepSeek's streams
    "no Sinkhorn iterations": (DEEPSEEK, set_to("_sinkhorn_iterations", 1)),
    "one more Sinkhorn iteration": (DEEPSEEK, changed("_sinkhorn_iterations", lambda count: count + 1)),
    "transposed combine": (DEEPSEEK, wrapped("_sinkhorn", lambda right, logits: right(logits).mT)),
    "write weights not doubled": (DEEPSEEK, wrapped("_stream_weights", write_not_doubled)),
    "stream scales in reverse": (DEEPSEEK, weights(("attn_scale", "ffn_scale"), lambda x: x.flip(0))),
    "unlagged pre-mix": (V41, set_to("_reads_lag", False)),
    "lagged pre-mix": (V4, set_to("_reads_lag", True)),
    "collapse by the last pre-mix": (V4, set_to("_learned_collapse", False)),
    "collapse by the mean": (DEEPSEEK, collapse_by_mean),
    # DeepSeek's attention
    "no main_norm": (DEEPSEEK, without_norm("main_norm")),
    "no kv norm": (DEEPSEEK, without_norm("kv_norm")),
    "no per-head query norm": (V4, set_to("_norms_query_heads", False)),
    "per-head query norm": (V41, set_to("_norms_query_heads", True)),
    "no sinks": (DEEPSEEK, set_to("_softmax_with_sinks", lambda name, scores: scores.softmax(dim=-1))),
    "no inverse rotation": (DEEPSEEK, set_to("_rotate_back", lambda x, positions: x)),
    "RoPE in halves": (DEEPSEEK, rotation_of_reordered_channels(halves_as_neighbours)),
    "RoPE on the leading channels": (DEEPSEEK, rotation_of_reordered_channels(leading_as_trailing)),
    "the compressed layers' RoPE base": (DEEPSEEK, set_to("_rope_theta", 160000)),
    "swapped output groups": (DEEPSEEK, wrapped("_project_groups", swapped_groups)),
    # DeepSeek's experts
    "sigmoid scores": (DEEPSEEK, rewritten("_expert_scores", sigmoid_scores)),
    "no gate bias": (DEEPSEEK, weights("gate.bias", torch.zeros_like)),
    "gate bias in the weights": (DEEPSEEK, gate_bias_in_weights),
    "the gate bias for images": (
        V41, wrapped("_weight", lambda right, name: right(name.replace("gate.bias", "gate.bias_vl")))
    ),
    "one more expert": (DEEPSEEK, changed("_experts_used", lambda count: count + 1)),
    "expert weights not normalised": (DEEPSEEK, set_to("_norms_shares", False)),
    "no route scale": (DEEPSEEK, set_to("_route_scale", 1.0)),
    "no clamp": (DEEPSEEK, set_to("_limit", math.inf)),
    "clamp after the SiLU": (DEEPSEEK, rewritten("_swiglu", clamp_after_silu)),
    "gate clamped from below too": (DEEPSEEK, rewritten("_swiglu", gate_clamped_below)),
    "swapped w1 and w3": (DEEPSEEK, swapped_weights(".w1.", ".w3.")),
    "no shared expert": (DEEPSEEK, set_to("_shared_expert", lambda name, x: 0)),
    # Number formats
    "wrong FP8 block size": (DEEPSEEK, changed("_fp8_block", lambda size: 2 * size)),
    "swapped MXFP4 nibbles": (DEEPSEEK, swapped_nibbles),
}  # fmt: skip

MISWIRINGS = {name: Miswiring(*entry) for name, entry in _TABLE.items()}


def miswirings_of(backbone):
    return [name for name, miswiring in MISWIRINGS.items() if backbone in miswiring.backbones]
