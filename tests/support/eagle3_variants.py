"""Makes a checkpoint for each variant of EAGLE-3's architecture."""

import numpy as np

from tests.support import tiny_models

NESTED = "eagle_aux_hidden_state_layer_ids"
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32}
_random = np.random.default_rng(0)


def gains(size):
    return _random.uniform(0.5, 1.5, size).astype(np.float32)


def with_taps(taps, **tensors):
    fc = _random.normal(0, (64 * len(taps)) ** -0.5, (64, 64 * len(taps))).astype(np.float32)
    return {"eagle_config": {NESTED: [tap - 1 for tap in taps]}}, {"fc.weight": fc, **tensors}, taps


def each_tap(count):
    return {f"fc_norm.{index}.weight": gains(64) for index in range(count)}


def variant(tensors=None, **settings):
    return settings, tensors or {}, (2, 4, 5)


# Each variant has its settings, tensors and taps, and then the CPU-side operations that llama-server lacks.
VARIANTS = {
    "norm_before_fc": (variant({"input_norm.weight": gains(192)}, norm_before_fc=True), []),
    "nested norm_before_fc": (
        variant({"input_norm.weight": gains(192)}, eagle_config={"norm_before_fc": True}),
        [],
    ),
    "fc_norm": (variant(each_tap(3), fc_norm=True), ["norm_each_tap"]),
    "norm_output": (variant(norm_output=True), ["norm_output"]),
    "EAGLE 3.1": (variant(each_tap(3), fc_norm=True, norm_output=True), ["norm_each_tap", "norm_output"]),
    "fc bias": (variant({"fc.bias": gains(64)}, bias=True), ["fc_bias"]),
    "one tap": (with_taps((3,)), []),
    "two taps": (with_taps((2, 6)), []),
    "four taps": (with_taps((2, 3, 5, 7)), ["taps"]),
    "five normed taps": (with_taps((1, 2, 3, 5, 7), **each_tap(5)), ["taps", "norm_each_tap"]),
    "two taps normed together": (with_taps((2, 6), **{"input_norm.weight": gains(128)}), ["norm_all_taps"]),
    "a tap after the last layer": (with_taps((2, 4, 8)), ["last_tap"]),
    "tied head": (variant(embedding=True, head=False, tie_word_embeddings=True), []),
    "yarn": (variant(rope_scaling=YARN), []),
    "yarn with equal mscales": (variant(rope_scaling=YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}), []),
    "yarn untruncated": (
        variant(rope_parameters=YARN | {"truncate": False, "beta_fast": 2, "rope_theta": 90}),
        [],
    ),
    "partial rotary": (variant(partial_rotary_factor=0.25), []),
    "partial yarn": (variant(rope_parameters=YARN | {"partial_rotary_factor": 0.5}), []),
    "mrope": (variant(rope_scaling={"type": "mrope", "mrope_section": [8, 12, 12]}), []),
    "rope by layer type": (variant(rope_parameters={"full_attention": {"rope_theta": 50.0}}), []),
    "sliding window": (variant(sliding_window=6, layer_types=["sliding_attention"]), ["sliding_window"]),
    "a window shorter than a chain": (variant(sliding_window=2), ["sliding_window"]),
}


def checkpoint_of(tiny, name):
    (settings, tensors, taps), _ = VARIANTS[name]
    checkpoint = tiny_models.drafter(tiny.model, **settings)
    checkpoint.tensors |= tensors
    return checkpoint, taps
