"""Lists the tensors of an EAGLE-3 drafter's layers, and finds the options that they need of a graph."""

from collections.abc import Collection
from dataclasses import dataclass

from eagle3_convert.drafters.layer_options import USUAL_ACTIVATION, bias_entries, bias_options
from eagle3_convert.eagle3.checkpoint import Eagle3Checkpoint
from eagle3_convert.readers.gguf_header import Metadata
from eagle3_convert.readers.manifest import TensorEntry
from eagle3_convert.writers import metadata


@dataclass(frozen=True)
class LayerPlan:
    """The part of a GGUF's plan that concerns the layers."""

    entries: list[TensorEntry]
    unused: list[str]  # tensors that a trainer saves and never reads
    options: tuple[str, ...]  # With any of these, the drafter needs our own graph.
    settings: Metadata


def plan_layers(drafter: Eagle3Checkpoint) -> LayerPlan:
    """Plans the layers from the tensors that the checkpoint holds.

    For llama.cpp's graph, q and k are reordered so that RoPE rotates adjacent channels. A drafter that needs
    our graph keeps the checkpoint's order, so that its norms and biases keep theirs too.
    """
    entries = _entries(drafter, interleave=False)
    options = _options(drafter, [entry.name for entry in entries])
    settings = {"block_count": metadata.count(len(drafter.layer_prefixes))}
    if drafter.activation != USUAL_ACTIVATION:
        settings["hidden_activation"] = metadata.text(drafter.activation)
    if drafter.sliding_window and not all(sliding := _sliding_layers(drafter)):
        settings["attention.sliding_window_pattern"] = metadata.flags(sliding)
    # vLLM gives every layer a hidden_norm, although only those that read the embedding apply it.
    norms = {f"{prefix}hidden_norm.weight" for prefix in drafter.layer_prefixes}
    unused = sorted(norms - {entry.source for entry in entries})
    return LayerPlan(entries if options else _entries(drafter, interleave=True), unused, options, settings)


def _entries(drafter: Eagle3Checkpoint, *, interleave: bool) -> list[TensorEntry]:
    layer, weights, entries = drafter.layer, drafter.weights, []
    has_head_norms = any(key.endswith((".q_norm.weight", ".k_norm.weight")) for key in weights)
    for index, prefix in enumerate(drafter.layer_prefixes):
        # The first layer reads the token's embedding beside the state. In DeepSpec the later ones do too.
        queries = weights.get(f"{prefix}self_attn.q_proj.weight")
        reads_embedding = index == 0 or (queries is not None and queries.shape[1:] == (2 * layer.width,))
        if reads_embedding:
            norm = f"blk.{index}.attn_norm_2.weight"
            entries.append(TensorEntry(f"{prefix}hidden_norm.weight", norm, (layer.width,)))
        input_width = layer.width * (2 if reads_embedding else 1)
        usual = layer.entries(prefix, index, input_width=input_width, interleave=interleave)
        entries += usual + bias_entries(usual, weights)
        entries += layer.head_norms(prefix, index) if has_head_norms else []
    return entries


def _options(drafter: Eagle3Checkpoint, names: Collection[str]) -> tuple[str, ...]:
    present = {
        "layers": len(drafter.layer_prefixes) > 1,
        "qk_norm": any(".attn_q_norm." in name for name in names),
        **dict.fromkeys(bias_options(names), True),
        "activation": drafter.activation != USUAL_ACTIVATION,
    }
    return tuple(option for option, is_there in present.items() if is_there)


def _sliding_layers(drafter: Eagle3Checkpoint) -> list[bool]:
    """Returns for each layer whether it has the sliding window."""
    config, count = drafter.config, len(drafter.layer_prefixes)
    if count == 1:
        return [True]
    if not isinstance(kinds := config.get("layer_types"), list):
        # In Qwen's configs, this many of the first layers have full attention.
        full = config.count("max_window_layers") if config.get("max_window_layers") else 0
        return [index >= full for index in range(count)]
    if len(kinds) != count:
        raise config.invalid("layer_types", f"a list with the kind of each of its {count} layers")
    return [kind == "sliding_attention" for kind in kinds]
