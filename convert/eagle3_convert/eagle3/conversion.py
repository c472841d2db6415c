"""Converts an EAGLE-3 checkpoint to an `eagle3` GGUF."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from eagle3_convert.drafters.draft_vocabulary import VOCABULARY_MAPS, read_draft_ids
from eagle3_convert.drafters.overrides import Overrides
from eagle3_convert.drafters.taps import GIVEN_RULE, Taps
from eagle3_convert.drafters.tensors import CHECKPOINT_EMBEDDING, CHECKPOINT_HEAD, folded
from eagle3_convert.eagle3.checkpoint import (
    FC_BIAS,
    INPUT_NORM,
    Eagle3Checkpoint,
    read_eagle3_config,
    tap_norm,
)
from eagle3_convert.eagle3.config_warnings import config_warnings, rope_base_hint, unknown_settings
from eagle3_convert.eagle3.dialects import TAP_COUNT
from eagle3_convert.eagle3.layers import plan_layers
from eagle3_convert.eagle3.taps import read_taps
from eagle3_convert.eagle3.tensors import without_padding
from eagle3_convert.eagle3.wiring import EAGLE3_ARCHITECTURE, Wiring
from eagle3_convert.errors import Eagle3Error
from eagle3_convert.readers.manifest import TensorEntry, check_manifest
from eagle3_convert.readers.sources import Checkpoint, Source
from eagle3_convert.targets.facts import TargetFacts
from eagle3_convert.writers import metadata
from eagle3_convert.writers.writer import Conversion, write_gguf

_FC = "fc.weight"


logger = logging.getLogger(__name__)


def convert_eagle3(
    checkpoint: Checkpoint, target: Source, output: Path, outtype: str, overrides: Overrides
) -> None:
    """Writes an EAGLE-3 checkpoint as a GGUF, and logs how its config was interpreted."""
    read_eagle3_config(checkpoint)  # A bad config is refused before the target is fetched.
    facts, drafter = TargetFacts.read(target), Eagle3Checkpoint.read(checkpoint, overrides)
    taps = (
        read_taps(checkpoint.config, drafter.dialect, facts.layers)
        if overrides.taps is None
        else Taps(tuple(overrides.taps), GIVEN_RULE)
    )
    if overrides.taps is not None and max(taps.layers) > facts.layers:
        raise Eagle3Error(
            f"{facts.name} has {facts.layers} layers, so a tap is at most {facts.layers}. Correct --taps."
        )
    conversion, wiring = plan_eagle3(drafter, taps, facts)

    logger.info(
        "%s's layout. It taps the inputs of layers %s: %s.",
        drafter.dialect.name,
        list(taps.layers),
        taps.rule,
    )
    if advice := rope_base_hint(drafter, overrides):
        logger.info("%s", advice)
    if found := config_warnings(drafter, taps, overrides):
        logger.warning("%s `eagle3-gguf check` tests the result.", " ".join(found))
    for warning in unknown_settings(drafter):
        logger.warning("%s", warning)
    write_gguf(replace(conversion, name=checkpoint.name), output, outtype)
    wiring.warn_of_host_steps()


def plan_eagle3(
    drafter: Eagle3Checkpoint, taps: Taps, target: TargetFacts | None
) -> tuple[Conversion, Wiring]:
    """Checks the drafter, and returns the plan of its GGUF and its wiring.

    With no `target` it checks all that it can, but the plan is incomplete and must not be written.
    """
    name, config, layer, weights = drafter.name, drafter.config, drafter.layer, dict(drafter.weights)
    layers = taps.layers or (0,) * TAP_COUNT
    width = _target_width(drafter, taps, len(layers), target)
    vocabulary_size = config.count("vocab_size", len(target.tokens) if target else None)
    if target:
        weights, vocabulary_size = without_padding(weights, vocabulary_size, len(target.tokens))
        target.check_fit(name, width=width, vocabulary_size=vocabulary_size, taps=list(layers))
    if drafter.ties_head:
        weights[CHECKPOINT_HEAD] = weights[CHECKPOINT_EMBEDDING]
    draft_ids = read_draft_ids(weights, vocabulary_size, name)
    head_rows = vocabulary_size if draft_ids is None else len(draft_ids)
    _check_borrowing(drafter, set(weights), layer.width == width, head_rows)

    planned, features = plan_layers(drafter), len(layers) * width
    optional = [
        TensorEntry(CHECKPOINT_EMBEDDING, "token_embd.weight", (vocabulary_size, layer.width)),
        TensorEntry(CHECKPOINT_HEAD, "output.weight", (head_rows, layer.width)),
    ]
    entries = [
        *planned.entries,
        TensorEntry("norm.weight", "output_norm.weight", (layer.width,)),
        *(entry for entry in optional if entry.source in weights),
    ]
    norms = _feature_norms(drafter, len(layers), width)
    bias = [TensorEntry(FC_BIAS, "", (layer.width,))] if FC_BIAS in weights else []
    expected = [TensorEntry(_FC, _FC, (layer.width, features)), *entries, *norms, *bias]
    unlisted = {*VOCABULARY_MAPS, *planned.unused}
    check_manifest(expected, {key: weight for key, weight in weights.items() if key not in unlisted}, name)

    graph_norms = INPUT_NORM in weights and len(layers) == TAP_COUNT
    wiring = Wiring(
        layers,
        width,
        None if graph_norms or not norms else "all_taps" if INPUT_NORM in weights else "each_tap",
        tuple(_concatenated(drafter, bias).tolist()),
        drafter.norm_output,
        drafter.sliding_window,
        target is not None and Wiring.misreads_last_tap(layers, target.layers, target.architecture),
        planned.options,
    )
    gains = _concatenated(drafter, norms) if wiring.feature_norm else None
    weights[_FC] = folded(weights[_FC], gains, TAP_COUNT * wiring.graph_width)
    entries = [TensorEntry(_FC, _FC, weights[_FC].shape), *entries, *(norms if graph_norms else ())]

    settings = {
        **planned.settings,
        "vocab_size": metadata.count(vocabulary_size),
        **layer.metadata(),
        **wiring.metadata(),
        **({"target_block_count": metadata.count(target.layers)} if target else {}),
        "norm_before_residual": metadata.flag(drafter.norm_before_residual),
        **({"norm_before_fc": metadata.flag(True)} if graph_norms else {}),
        **(
            {"draft_window": metadata.count(config.count("draft_window"))}
            if config.get("draft_window")
            else {}
        ),
        "dialect": metadata.text(drafter.dialect.name),
        "tap_rule": metadata.text(taps.rule),
    }
    derived = layer.derived_tensors() | ({} if draft_ids is None else {"d2t": draft_ids})
    tokenizer = target.tokenizer if target else {}
    return Conversion(name, EAGLE3_ARCHITECTURE, settings, tokenizer, entries, weights, derived), wiring


def _feature_norms(drafter: Eagle3Checkpoint, taps: int, width: int) -> list[TensorEntry]:
    """Lists the norms that the drafter applies to the target's hidden states before fc."""
    if INPUT_NORM in drafter.weights:
        if tap_norm(0) in drafter.weights:
            raise Eagle3Error(
                f"{drafter.name} has both norm_before_fc and fc_norm, and the order in which they apply is "
                "not known. Use a drafter with only one of them."
            )
        return [TensorEntry(INPUT_NORM, "enc.output_norm.weight", (taps * width,))]
    has_any = any(key.startswith("fc_norm.") for key in drafter.weights)
    return [TensorEntry(tap_norm(index), "", (width,)) for index in range(taps) if has_any]


def _concatenated(drafter: Eagle3Checkpoint, vectors: list[TensorEntry]) -> NDArray[np.float32]:
    """Returns the vectors joined end to end, and refuses values that are not finite."""
    values = [drafter.weights[entry.source].read() for entry in vectors]
    for entry, vector in zip(vectors, values, strict=True):
        if not np.isfinite(vector).all():
            raise Eagle3Error(f"{entry.source} in {drafter.name} holds non-finite values. Download it again.")
    return np.concatenate([np.zeros(0, np.float32), *values])


def _target_width(drafter: Eagle3Checkpoint, taps: Taps, count: int, target: TargetFacts | None) -> int:
    """Returns the hidden size that the drafter expects its target to have."""
    config, fc = drafter.config, drafter.weights.get(_FC)
    columns = fc.shape[1] if fc and len(fc.shape) == 2 else 0
    if config.get("target_hidden_size") is not None:
        width = config.count("target_hidden_size")
    elif CHECKPOINT_EMBEDDING not in drafter.weights:
        width = drafter.layer.width
    # Only a drafter with its own embedding can differ in width, and then fc tells by how much.
    elif target and target.width == drafter.layer.width and columns % target.width == 0:
        width = target.width
    else:
        width = columns // count if columns and columns % count == 0 else drafter.layer.width
    if columns and columns % width == 0 and columns // width != count:
        raise Eagle3Error(
            f"fc.weight in {drafter.name} takes {columns // width} taps of width {width}, but there are "
            f"{count} ({taps.rule}). Give the right layer inputs with --taps."
        )
    return width


def _check_borrowing(drafter: Eagle3Checkpoint, tensors: set[str], same_width: bool, head_rows: int) -> None:
    """Refuses a drafter that lacks an embedding or a head and cannot use the target's at run time."""
    config = drafter.config
    stored_rows = (
        drafter.weights[CHECKPOINT_HEAD].shape[0]
        if CHECKPOINT_HEAD in drafter.weights and drafter.weights[CHECKPOINT_HEAD].shape
        else None
    )
    if config.count("draft_vocab_size", head_rows) not in (head_rows, stored_rows):
        found = (
            f"{CHECKPOINT_HEAD} has {head_rows} rows"
            if CHECKPOINT_HEAD in drafter.weights
            else f"{CHECKPOINT_HEAD} and d2t are missing"
        )
        raise Eagle3Error(f"{config.describe('draft_vocab_size')}, but {found}. Use the complete checkpoint.")
    for key in (CHECKPOINT_EMBEDDING, CHECKPOINT_HEAD):
        if key not in tensors and not same_width:
            raise Eagle3Error(
                f"{drafter.name} has no {key} and cannot borrow the target's, whose hidden size differs. "
                "Use the complete checkpoint."
            )
