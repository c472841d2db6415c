"""Plans the conversion of a block drafter whose layers are Qwen3's, or nearly."""

import logging

import numpy as np

from eagle3_convert.block import lattice, lilicorr
from eagle3_convert.block.common import BlockKeys, BlockSettings, markov_rank
from eagle3_convert.block.facts import (
    BLOCK_ARCHITECTURE,
    DFLASH,
    DFLASH2,
    DSPARK,
    LILICORR,
    MAX_BLOCK,
    MAX_MARKOV_BLOCK,
)
from eagle3_convert.block.qwen3_config import FAMILIES, Family, read_config
from eagle3_convert.block.qwen3_layers import Qwen3Layers
from eagle3_convert.drafters.draft_vocabulary import VOCABULARY_MAPS, read_draft_ids
from eagle3_convert.drafters.layer_options import bias_entries
from eagle3_convert.drafters.overrides import Overrides
from eagle3_convert.drafters.tensors import (
    CHECKPOINT_EMBEDDING,
    CHECKPOINT_HEAD,
    folded,
    require_fc,
    with_common_names,
)
from eagle3_convert.readers.config import CheckpointConfig
from eagle3_convert.readers.fp8 import dequantised
from eagle3_convert.readers.gguf_header import Metadata
from eagle3_convert.readers.manifest import TensorEntry, check_manifest
from eagle3_convert.readers.nvfp4 import with_nvfp4_decoded
from eagle3_convert.readers.sources import Checkpoint
from eagle3_convert.readers.weights import Weight, open_weights
from eagle3_convert.targets.conversion import MAX_LAYERS
from eagle3_convert.targets.facts import TargetFacts
from eagle3_convert.transformer.layer import LayerSettings
from eagle3_convert.writers import metadata
from eagle3_convert.writers.writer import Conversion

CONFIG_ARCHITECTURES = tuple(FAMILIES)

_MARKOV, _CONFIDENCE = "markov_head.markov_w1.weight", "confidence_head.proj.weight"
_SPECULATORS_TAPS = "aux_hidden_state_layer_ids"
# A drafter that has tensors with one of these prefixes is of that method, whatever its class name.
_METHOD_OF_PREFIX = {"markov_head.": DSPARK, lattice.SELECTOR: DFLASH2, lilicorr.SCORER: LILICORR}
# This maps the config's name for each scale factor that llama.cpp supports to its GGUF key.
_SCALES = {
    "attention_value_scale": "attention.value_scale",
    "input_embedding_scale": "embedding_scale",
    "output_multiplier": "logit_scale",
    "final_logit_softcapping": "final_logit_softcapping",
}

logger = logging.getLogger(__name__)


def plan_qwen3(checkpoint: Checkpoint, target: TargetFacts | None, overrides: Overrides) -> Conversion:
    """Does the work of `plan_block` for a drafter of one of the `FAMILIES`."""
    name, family = checkpoint.argument, FAMILIES[checkpoint.config.architecture]
    config = read_config(checkpoint, family, target)
    layers = family.layers.read(config, overrides.rope_base)
    block = BlockSettings.read(config, _block_keys(config, family), name, target, overrides)
    if (layer_count := config.count("num_hidden_layers")) > MAX_LAYERS:
        raise config.invalid("num_hidden_layers", f"at most {MAX_LAYERS}")

    weights = _read_weights(checkpoint, family, layers)
    require_fc(weights, "layers.0.", name)
    draft_ids = read_draft_ids(weights, block.vocabulary_size, name)
    # A DSpark head of the whole vocabulary is a copy of the target's, so it is borrowed at run time.
    is_copy = family.method == DSPARK and not layers.keeps_whole_head
    if is_copy and (draft_ids is None or len(draft_ids) == block.vocabulary_size):
        weights.pop(CHECKPOINT_HEAD, None)
        draft_ids = None
    head_rows = block.vocabulary_size if draft_ids is None else len(draft_ids)
    found = (
        method for start, method in _METHOD_OF_PREFIX.items() if any(k.startswith(start) for k in weights)
    )
    method, width = next(found, family.method), layers.sizes.width
    additions = _lattice_parts(config, method, layer_count)

    of_layers = [entry for index in range(layer_count) for entry in layers.entries(index, weights)]
    if layers.suits_own_graph and not additions and method != LILICORR:
        of_layers += bias_entries(of_layers, weights)
    entries = [
        TensorEntry("fc.weight", "fc.weight", (width, len(block.taps.layers) * width)),
        TensorEntry("hidden_norm.weight", "enc.output_norm.weight", (width,)),
        *of_layers,
        TensorEntry("norm.weight", "output_norm.weight", (width,)),
        *_head_entries(weights, method, width, block.vocabulary_size, head_rows),
        *(entry for each in additions for entry in each.entries),
    ]
    in_scorer = {key for key in weights if method == LILICORR and key.startswith(lilicorr.SCORER)}
    check_manifest(
        entries, {key: weights[key] for key in weights.keys() - in_scorer - {*VOCABULARY_MAPS}}, name
    )

    settings = {"block_count": metadata.count(layer_count), **layers.metadata(), **block.settings()}
    settings |= _attention_settings(config, layer_count) | _target_settings(target, layers.sizes)
    settings |= _scales(config, method) | {k: v for each in additions for k, v in each.settings.items()}
    if method == DSPARK or config.get("sample_from_anchor") is not None:
        usual = not (_is_speculators(config) or config.get("transformer_layer_config"))
        stated = config.get("sample_from_anchor") is not None
        settings["sample_from_anchor"] = metadata.flag(config.flag("sample_from_anchor") if stated else usual)
        settings["has_confidence_head"] = metadata.flag(_CONFIDENCE in weights)
    # llama.cpp wants a divisor for every pair of channels, rotated or not.
    derived = {
        key: np.pad(divisors, (0, layers.sizes.head_size // 2 - len(divisors)), constant_values=1)
        for key, divisors in layers.sizes.derived_tensors().items()
    }
    derived |= {} if draft_ids is None else {"d2t": draft_ids}
    weights = layers.in_neox_order(weights)
    conversion = Conversion(name, BLOCK_ARCHITECTURE, settings, block.tokenizer(), entries, weights, derived)
    return lilicorr.with_scorer(conversion, config) if method == LILICORR else conversion


def _is_speculators(config: CheckpointConfig) -> bool:
    return config.get(_SPECULATORS_TAPS) is not None and not config.get("dflash_config")


def _block_keys(config: CheckpointConfig, family: Family) -> BlockKeys:
    taps_key, shift = (_SPECULATORS_TAPS, 0) if _is_speculators(config) else ("target_layer_ids", 1)
    most_rows = MAX_MARKOV_BLOCK if family.method == DSPARK else MAX_BLOCK
    return BlockKeys(taps_key, shift, "block_size", "mask_token_id", most_rows)


def _read_weights(checkpoint: Checkpoint, family: Family, layers: Qwen3Layers) -> dict[str, Weight]:
    name = checkpoint.argument
    weights = dequantised(with_nvfp4_decoded(open_weights(checkpoint), name), layers.config, name)
    weights = {family.other_names.get(key, key): each for key, each in layers.as_qwen3(weights).items()}
    # LiLiCorr's graph needs all of its scorer's biases, even those that are zero.
    scorer = {key.removeprefix("model."): each for key, each in weights.items() if lilicorr.SCORER in key}
    weights = with_common_names(weights, name) | scorer
    if layers.config.get("has_embed_tokens") is False:  # It is then a copy of the target's.
        weights.pop(CHECKPOINT_EMBEDDING, None)
    return weights


def _lattice_parts(config: CheckpointConfig, method: str, layers: int) -> list[lattice.Addition]:
    """Returns the convolutions and the selector, where the method has them."""
    has_convolutions = method == DFLASH2 or bool(config.get("conv_kernel_size"))
    if method in (DFLASH, DSPARK):
        if has_convolutions:
            raise config.unsupported("conv_kernel_size", "llama.cpp has it only for DFlash2 and LiLiCorr.")
        return []
    if config.flag("sample_from_anchor"):
        raise config.unsupported("sample_from_anchor", f"Use a {method} drafter that was trained without it.")
    parts = [lattice.convolutions(config, layers)] if has_convolutions else []
    return [*parts, lattice.selector(config)] if method == DFLASH2 else parts


def _scales(config: CheckpointConfig, method: str) -> Metadata:
    # These two keep the order of a row's logits, so they matter only where something is added to those.
    for key, neutral in (("output_multiplier", 1), ("final_logit_softcapping", 0)):
        if method in (DSPARK, LILICORR) and config.get(key, neutral) != neutral:
            logger.warning(
                "Its config sets %s, which llama.cpp leaves out of %s. That may lower acceptance, which "
                "`eagle3-gguf check` measures.",
                key,
                method,
            )
    return {key: metadata.number(config.number(own)) for own, key in _SCALES.items() if config.get(own)}


def _head_entries(
    weights: dict[str, Weight], method: str, width: int, vocabulary: int, head_rows: int
) -> list[TensorEntry]:
    """Lists the embedding and the heads that the checkpoint has.

    A confidence head that does not read the Markov embedding is padded with zeros, in `weights`.
    """
    optional = [
        TensorEntry(CHECKPOINT_EMBEDDING, "token_embd.weight", (vocabulary, width)),
        TensorEntry(CHECKPOINT_HEAD, "output.weight", (head_rows, width)),
    ]
    required = []
    if method == DSPARK and any(key.startswith(("markov_head.", "confidence_head.")) for key in weights):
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
