"""The options of a drafter's layers that llama.cpp's graphs lack, and that eagle3-gguf's own graph runs."""

import re
from collections.abc import Collection, Iterable

from eagle3_convert.readers.config import CheckpointConfig
from eagle3_convert.readers.manifest import TensorEntry

USUAL_ACTIVATION = "silu"
ACTIVATION_KEYS = ("hidden_act", "hidden_activation")
# This maps each of transformers' names for an activation to the one that a GGUF stores.
ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish"), USUAL_ACTIVATION),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new", "gelu_fast"), "gelu_pytorch_tanh"),
    **{name: name for name in ("gelu", "quick_gelu", "relu", "relu2")},
}
DESCRIPTIONS = {
    "layers": "several layers",
    "qk_norm": "q/k norms",
    "attention_bias": "an attention bias",
    "mlp_bias": "an MLP bias",
    "activation": "another activation than SiLU",
}
_BIASES = {
    "attention_bias": re.compile(r"blk\.\d+\.attn_(q|k|v|output)\.bias"),
    "mlp_bias": re.compile(r"blk\.\d+\.ffn_(gate|up|down)\.bias"),
}


def read_activation(config: CheckpointConfig) -> str:
    """Returns the GGUF's name for the activation of the drafter's MLP."""
    key = next((key for key in ACTIVATION_KEYS if config.get(key) is not None), ACTIVATION_KEYS[0])
    if (name := str(config.get(key, USUAL_ACTIVATION))) not in ACTIVATIONS:
        raise config.unsupported(key, f"Use a drafter with one of: {', '.join(ACTIVATIONS)}.")
    return ACTIVATIONS[name]


def bias_entries(entries: Iterable[TensorEntry], stored: Collection[str]) -> list[TensorEntry]:
    """Lists the bias of each of the matrices for which the checkpoint has stored one."""
    biases = (
        TensorEntry(_bias_of(entry.source), _bias_of(entry.name), entry.shape[:1])
        for entry in entries
        if len(entry.shape) == 2
    )
    return [bias for bias in biases if bias.source in stored]


def _bias_of(name: str) -> str:
    return name.removesuffix("weight") + "bias"


def bias_options(names: Collection[str]) -> list[str]:
    """Returns the keys of `DESCRIPTIONS` for the biases among a GGUF's tensors.

    A layer with no `attn_q` is one of LiLiCorr's scorer, whose biases llama.cpp does apply.
    """
    layers = tuple(name.removesuffix("attn_q.weight") for name in names if name.endswith(".attn_q.weight"))
    of_layers = [name for name in names if name.startswith(layers)]
    return [option for option, pattern in _BIASES.items() if any(map(pattern.fullmatch, of_layers))]


def own_graph_note(options: Iterable[str]) -> str | None:
    """Returns why a drafter with these options needs our graph, or None if it has none."""
    reasons = " and ".join(DESCRIPTIONS[option] for option in options)
    return f"eagle3-gguf's own, because it has {reasons}" if reasons else None
