"""Plans the conversion of a DFlash or DSpark checkpoint that has Qwen3's layers."""

import logging
from typing import Any

import numpy as np

from eagle3_convert.block.common import REMEDY, BlockKeys, BlockSettings, markov_rank
from eagle3_convert.block.facts import BLOCK_ARCHITECTURE, MAX_BLOCK, MAX_MARKOV_BLOCK
from eagle3_convert.drafters.draft_vocabulary import VOCABULARY_MAPS, read_draft_ids
from eagle3_convert.drafters.overrides import Overrides
from eagle3_convert.drafters.tensors import CHECKPOINT_EMBEDDING, CHECKPOINT_HEAD, folded, with_common_names
from eagle3_convert.errors import Eagle3Error
from eagle3_convert.readers.config import CheckpointConfig
from eagle3_convert.readers.fp8 import dequantised
from eagle3_convert.readers.gguf_header import Metadata
from eagle3_convert.readers.manifest import TensorEntry, check_manifest
from eagle3_convert.readers.sources import Checkpoint
from eagle3_convert.readers.weights import Weight, open_weights
from eagle3_convert.targets.conversion import MAX_LAYERS
from eagle3_convert.targets.facts import TargetFacts
from eagle3_convert.transformer.layer import LayerSettings, refuse_settings
from eagle3_convert.writers import metadata
from eagle3_convert.writers.writer import Conversion

CONFIG_ARCHITECTURES = (
    "DFlashDraftModel",
    "DFlashSpeculator",
    "Qwen3DSparkModel",
    "DSparkDraftModel",
    "DSparkSpeculator",
)

_MARKOV, _CONFIDENCE = "markov_head.markov_w1.weight", "confidence_head.proj.weight"
_SPECULATORS_TAPS = "aux_hidden_state_layer_ids"
_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "markov_head_type": ("vanilla",),
    "conv_kernel_size": (),  # Only DFlash2 sets this.
    "rope_is_neox_style": (True,),
}
# This maps the config's name for each scale factor that llama.cpp supports to its GGUF key.
_SCALES = {
    "attention_value_scale": "attention.value_scale",
    "input_embedding_scale": "embedding_scale",
    "output_multiplier": "logit_scale",
    "final_logit_softcapping": "final_logit_softcapping",
}

logger = logging.getLogger(__name__)


def plan_qwen3(checkpoint: Checkpoint, target: TargetFacts | None, overrides: Overrides) -> Conversion:
    """Does the work of `plan_block` for a drafter with Qwen3's layers."""
    name, config = checkpoint.argument, _read_config(checkpoint)
    plain = CheckpointConfig(config.values | dict.fromkeys(["is_causal", *_SCALES]), config.origin)
    layer = LayerSettings.read(plain, REMEDY, for_drafter=True, rope_base=overrides.rope_base)
    is_speculators = config.get(_SPECULATORS_TAPS) is not None and not config.get("dflash_config")
    is_dspark = "DSpark" in checkpoint.config.architecture
    taps_key, shift = (_SPECULATORS_TAPS, 0) if is_speculators else ("target_layer_ids", 1)
    block = BlockSettings.read(
        config,
        BlockKeys(
            taps_key, shift, "block_size", "mask_token_id", MAX_MARKOV_BLOCK if is_dspark else MAX_BLOCK
        ),
        name,
        target,
        overrides,
    )
    if (layers := config.count("num_hidden_layers")) > MAX_LAYERS:
        raise config.invalid("num_hidden_layers", f"at most {MAX_LAYERS}")

    weights = with_common_names(dequantised(open_weights(checkpoint), config, name), name)
    draft_ids = read_draft_ids(weights, block.vocabulary_size, name)
    # Such a head or embedding is a copy of the target's, which the drafter borrows at run time.
    if is_dspark and (draft_ids is None or len(draft_ids) == block.vocabulary_size):
        weights.pop(CHECKPOINT_HEAD, None)
        draft_ids = None
    if config.get("has_embed_tokens") is False:
        weights.pop(CHECKPOINT_EMBEDDING, None)
    head_rows = block.vocabulary_size if draft_ids is None else len(draft_ids)

    entries = [
        TensorEntry("fc.weight", "fc.weight", (layer.width, len(block.taps.layers) * layer.width)),
        TensorEntry("hidden_norm.weight", "enc.output_norm.weight", (layer.width,)),
        *(entry for index in range(layers) for entry in _layer_entries(layer, index)),
        TensorEntry("norm.weight", "output_norm.weight", (layer.width,)),
        *_head_entries(weights, layer.width, block.vocabulary_size, head_rows),
    ]
    check_manifest(
        entries, {key: weight for key, weight in weights.items() if key not in VOCABULARY_MAPS}, name
    )

    settings = {"block_count": metadata.count(layers), **layer.metadata(), **block.settings()}
    settings |= _attention_settings(config, layers) | _target_settings(target, layer)
    settings |= {key: metadata.number(config.number(own)) for own, key in _SCALES.items() if config.get(own)}
    if is_dspark or _MARKOV in weights or config.get("sample_from_anchor") is not None:
        usual = not (is_speculators or config.get("transformer_layer_config"))
        stated = config.get("sample_from_anchor") is not None
        settings["sample_from_anchor"] = metadata.flag(config.flag("sample_from_anchor") if stated else usual)
        settings["has_confidence_head"] = metadata.flag(_CONFIDENCE in weights)
    # llama.cpp wants a divisor for every pair of channels, rotated or not.
    derived = {
        key: np.pad(divisors, (0, layer.head_size // 2 - len(divisors)), constant_values=1)
        for key, divisors in layer.derived_tensors().items()
    }
    derived |= {} if draft_ids is None else {"d2t": draft_ids}
    return Conversion(name, BLOCK_ARCHITECTURE, settings, block.tokenizer(), entries, weights, derived)


def _read_config(checkpoint: Checkpoint) -> CheckpointConfig:
    method = "DSpark" if "DSpark" in checkpoint.config.architecture else "DFlash"
    origin = f"The config.json of the {method} drafter {checkpoint.argument}"
    config = CheckpointConfig({"block_size": 16}, origin).with_values(checkpoint.config)
    config = config.overlaid("transformer_layer_config").overlaid("dflash_config")
    refuse_settings(config, _NEUTRAL_VALUES, REMEDY)
    if checkpoint.has("mask_embedding.pt"):
        raise Eagle3Error(
            f"{checkpoint.argument} patches the target's embedding (mask_embedding.pt). Convert it with "
            "llama.cpp's convert_hf_to_gguf.py, and give that GGUF as -md."
        )
    return config


def _layer_entries(layer: LayerSettings, index: int) -> list[TensorEntry]:
    prefix = f"layers.{index}."
    return layer.entries(prefix, index, input_width=layer.width, interleave=False) + layer.head_norms(
        prefix, index
    )


def _head_entries(
    weights: dict[str, Weight], width: int, vocabulary: int, head_rows: int
) -> list[TensorEntry]:
    """Lists the embedding and the heads that the checkpoint has.

    A confidence head that does not read the Markov embedding is padded with zeros, in `weights`.
    """
    optional = [
        TensorEntry(CHECKPOINT_EMBEDDING, "token_embd.weight", (vocabulary, width)),
        TensorEntry(CHECKPOINT_HEAD, "output.weight", (head_rows, width)),
    ]
    required = []
    if any(key.startswith(("markov_head.", "confidence_head.")) for key in weights):
        rank = markov_rank(weights.get(_MARKOV))
        required = [
            TensorEntry(_MARKOV, "markov_w1.weight", (vocabulary, rank)),
            TensorEntry("markov_head.markov_w2.weight", "markov_w2.weight", (head_rows, rank)),
        ]
        if projection := weights.get(_CONFIDENCE):
            if projection.shape == (1, width):
                weights[_CONFIDENCE] = folded(projection, None, width + rank)
            required.append(TensorEntry(_CONFIDENCE, "conf_proj.weight", (1, width + rank)))
            optional.append(TensorEntry("confidence_head.proj.bias", "conf_proj.bias", (1,)))
    return required + [entry for entry in optional if entry.source in weights]


def _attention_settings(config: CheckpointConfig, layers: int) -> Metadata:
    settings = {}
    if key := next((key for key in ("is_causal", "causal") if config.get(key) is not None), None):
        settings["attention.causal"] = metadata.flag(config.flag(key))
    kinds = ["sliding_attention"] * layers if config.get("use_swa") else config.get("layer_types", [])
    key = "swa_window_size" if config.get("swa_window_size") else "sliding_window"
    is_on = config.get(key) and (config.get("use_swa") or config.get("use_sliding_window", True))
    if not (is_on and isinstance(kinds, list) and "sliding_attention" in kinds):
        return settings
    if len(sliding := [kind == "sliding_attention" for kind in kinds]) != layers:
        raise config.invalid("layer_types", f"a list with the kind of each of its {layers} layers")
    settings["attention.sliding_window"] = metadata.count(config.count(key))
    settings["attention.sliding_window_pattern"] = metadata.flags(sliding)
    # llama.cpp has one flag for all layers, and its converter does not read speculators' key.
    if all(sliding) and config.get("sliding_window_non_causal") is False:
        settings.setdefault("attention.causal", metadata.flag(True))
    if "attention.causal" not in settings and not config.get("sliding_window_non_causal"):
        logger.warning(
            "Its trainer may have made the sliding layers causal. llama.cpp lets every layer see the whole "
            "block, which would lower acceptance. `eagle3-gguf check` measures it."
        )
    return settings


def _target_settings(target: TargetFacts | None, layer: LayerSettings) -> Metadata:
    """Returns the settings that the drafter inherits from its target."""
    settings = {}
    if target and target.scales_embedding:
        settings["embedding_scale"] = metadata.number(target.width**0.5)
    if target and target.has_rope_sections and layer.rope.frequency_divisors is None:
        settings["rope.dimension_sections"] = metadata.integers([layer.head_size // 2, 0, 0, 0])
    return settings
